"""Other people's clients, with their default settings, against real Triton and a real model.

They run in an environment of their own. The server is that of the project's.
"""

import os
from pathlib import Path

import pytest

from support import served

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Nothing is reported to anyone, or traced.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    CUDA_VISIBLE_DEVICES="",
)


@pytest.fixture(scope="session")
def model():
    """Clients call it by its name on the hub, where lm-evaluation-harness finds its tokenizer."""
    return MODEL


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    config = {"models": {MODEL: {"source": MODEL, "engine": {"dtype": "float32"}}}}
    environment = os.environ | {"XDG_STATE_HOME": str(folder)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(served, "HEADRACE", str(Path(__file__).parents[2] / ".venv/bin/headrace"))
        with served.serving(folder, config=config, env=environment) as running:
            yield f"http://{running.http}/v1"
