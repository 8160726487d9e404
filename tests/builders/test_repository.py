from pathlib import Path

import pytest

from headrace.builders.repository.files import repository_files, write_repository
from headrace.control.config_file import load_config
from headrace.core.errors import SetupError

COMMITTED = Path(__file__).parents[2] / "model_repository"


def test_committed_repository_is_what_the_default_config_generates():
    found = {
        str(path.relative_to(COMMITTED)): path.read_text()
        for path in COMMITTED.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert found == repository_files(load_config(), "local"), "run `make repository`"


def test_router_is_left_out_where_it_could_not_reach_an_intents_model():
    config = load_config()
    del config.models["large"]
    models = {path.split("/")[0] for path in repository_files(config, "local")}
    assert models == {"classifier", "embed", "rerank", "small"}


def test_existing_folder_is_never_overwritten(tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(SetupError, match="not empty"):
        write_repository({"a/config.pbtxt": ""}, tmp_path)
