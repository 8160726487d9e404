import json

import pytest
import yaml

from headrace.builders.repository.files import repository_files
from headrace.control.config_file import DEFAULT_CONFIG, load_config
from headrace.core.contracts.encoders import write_texts
from headrace.core.errors import ConfigError
from support.client import Client, tensor_request
from support.models import ENCODER, SMALL
from support.served import headrace, serving


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    rows = [
        {"Text": text, "Intent": intent.upper() if index == 3 else intent}
        for intent, texts in load_config().examples.items()
        for index, text in enumerate(texts)
    ]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "test.csv").write_text(
        "text;label\nShe don't has it.;grammar\nSummarize this page.;summarize\n"
        "Why is grass green?;chat\nSuggest related questions on tea.;chat\n"
    )
    arguments = ["train.jsonl", "--test=test.csv", "--out=head.json", "--json"]
    return folder, json.loads(headrace("classifier", "train", *arguments, cwd=folder).stdout)


def test_report_gives_accuracy_confusions_and_a_threshold(trained):
    _, report = trained
    assert (report["labels"], report["accuracy"]) == (4, 0.75)
    assert report["confusions"] == [{"label": "chat", "predicted": "related_questions", "count": 1}]
    assert 0.25 < report["threshold"] < 1


async def test_trained_head_is_served(trained, unused_address):
    folder, _ = trained
    config = {
        "models": {"small": {"source": SMALL, "pools": {"far": {"triton": [unused_address]}}}},
        "embedders": {"embed": {"source": ENCODER}},
        "intents": {"chat": {"model": "small"}},
        "classifier": {"head": "head.json"},
    }
    with serving(folder, config=config) as served:
        request = tensor_request("classifier", write_texts(["Summarize this article."]))
        answer = await Client(served.grpc).infer(request)
    assert answer.outputs["intent"] == b"summarize"


def test_head_for_another_encoder_is_refused(trained):
    folder, _ = trained
    config = yaml.safe_load(DEFAULT_CONFIG.read_text())
    config["classifier"] |= {"head": "head.json", "pooling": "first"}
    (folder / "other.yaml").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="was trained on all-MiniLM-L6-v2 with its own pooling"):
        repository_files(load_config(folder / "other.yaml"), "local")
