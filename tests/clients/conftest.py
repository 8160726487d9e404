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
    OMP_NUM_THREADS="1",
)


def write_random_model(folder):
    """It is quick, and tries all that a grammar allows. Its imports must follow the settings."""
    from transformers import AutoTokenizer

    from support.tiny_models import write_tiny_model

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    write_tiny_model(folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    return folder


@pytest.fixture(scope="session")
def model():
    """Clients call it by its name on the hub, where lm-evaluation-harness finds its tokenizer."""
    return MODEL


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    sources = {MODEL: MODEL, "random": str(write_random_model(folder / "random"))}
    models = {name: {"source": x, "engine": {"dtype": "float32"}} for name, x in sources.items()}
    environment = os.environ | {"XDG_STATE_HOME": str(folder)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(served, "HEADRACE", str(Path(__file__).parents[2] / ".venv/bin/headrace"))
        with served.serving(folder, config={"models": models}, env=environment) as running:
            yield f"http://{running.http}/v1"
