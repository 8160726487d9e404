"""A model's public name may hold a slash, as on a model hub."""

import json

import pytest
from pydantic import ValidationError

from headrace.builders.repository.files import repository_files
from headrace.core.config.hybrid import ControlSettings
from headrace.core.config.schema import Config
from headrace.scheduler.telemetry.state_folder import StateFolder
from support.client import fetch
from support.fake_triton import EchoLlm
from support.models import SMALL

NAME = "acme/Chat-1.5B"


@pytest.mark.parametrize("name", ["/a", "a/", "a//b", "a/../b", "a/.b", "a/ready", "a/versions/1"])
def test_a_name_that_would_leave_its_folder_or_pass_for_a_route_is_refused(name):
    with pytest.raises(ValidationError):
        Config.model_validate({"models": {name: {"source": SMALL}}})


def test_two_names_may_not_share_a_folder():
    models = {name: {"source": SMALL} for name in ("a/b", "a--b")}
    with pytest.raises(ValidationError, match=r"already used by models\.a/b"):
        Config.model_validate({"models": models})


def test_a_repository_has_one_folder_for_each_model():
    intents = {each: {"model": NAME, "examples": [each]} for each in ("team/ask", "tell")}
    embedders = {"acme/embed": {"source": "Xenova/all-MiniLM-L6-v2"}}
    sections = {"models": {NAME: {"source": SMALL}}, "intents": intents, "embedders": embedders}
    files = repository_files(Config.model_validate(sections), "local")
    folders = {path.partition("/")[0] for path in files}
    assert folders == {"acme--Chat-1.5B", "acme--embed", "classifier", "router", "ensemble"}
    assert 'string_value: "acme--Chat-1.5B"' in files["router/config.pbtxt"]


def test_a_bar_is_remembered_under_the_public_name(tmp_path):
    folder = StateFolder(ControlSettings(state=str(tmp_path)))
    folder.mark(NAME, "new", "it is slow")
    assert folder.marked() == {(NAME, "new"): "it is slow"}


async def test_every_route_key_and_metric_takes_the_public_name(rig, keys):
    replica = await rig.replica(EchoLlm("acme--Chat-1.5B"))
    models = {NAME: {"source": SMALL, "pools": {"p": {"triton": [replica.option]}}}}
    gateway = await rig.configured(models=models, gateway=keys(k={"models": [NAME]}))
    client, key = gateway.openai("k"), {"Authorization": "Bearer k"}

    assert [each.id async for each in client.models.list()] == [NAME]
    assert (await client.models.retrieve(NAME)).id == NAME
    assert (await client.completions.create(model=NAME, prompt="Hi")).choices[0].text == "Hi"
    for path in (NAME, "acme%2FChat-1.5B", f"{NAME}/versions/1"):
        *_, text = await gateway.post(f"/v2/models/{path}/generate", {"text_input": "Hi"}, **key)
        assert json.loads(text).items() >= {"model_name": NAME, "text_output": "Hi"}.items()
        for route in ("", "/config"):
            found = await fetch(gateway.endpoints.http, f"/v2/models/{path}{route}", **key)
            assert found[1]["name"] == NAME
    assert await gateway.metric("headrace_requests_total", model=NAME, code="OK") == 4
