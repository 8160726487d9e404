"""Fetching what this machine's replicas will load."""

from headrace.control.local.plan import local_replicas
from headrace.core.checkpoint import Architecture
from headrace.core.config.schema import Config, Encoder, Llm
from headrace.core.hub import fetch_encoder, fetch_llm, fetch_text_files


def local_checkpoints(config: Config) -> tuple[list[Llm], list[Encoder]]:
    held = {model for models in local_replicas(config).values() for model in models}
    llms = [llm for name, llm in config.models.items() if name in held]
    encoders: list[Encoder] = [each for name, each in config.embedders.items() if name in held]
    if held and config.examples:
        encoders.append(config.classifier)
    return llms, encoders


def check_architecture(llm: Llm) -> None:
    Architecture.read(fetch_text_files(llm), llm.source)


def download_models(config: Config) -> None:
    llms, encoders = local_checkpoints(config)
    for llm in llms:  # refuse any of them before fetching gigabytes of another
        check_architecture(llm)
    for llm in llms:
        fetch_llm(llm)
    for encoder in encoders:
        fetch_encoder(encoder)
