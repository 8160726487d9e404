"""Reading a repository, ours or anyone's, and what its launch needs."""

from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from headrace.builders.tensorrt.engine import BuiltEngine
from headrace.builders.tensorrt.model_config import BACKEND, ENGINE_PARAMETER
from headrace.core.contracts.model_config import ModelConfig
from headrace.core.errors import SetupError
from headrace.scheduler.fleet.model_configs import parameter


def config_paths(repository: Path) -> list[Path]:
    paths = sorted(repository.glob("*/config.pbtxt"))
    if not paths:
        raise SetupError(f"{repository} is no model repository: it has no MODEL/config.pbtxt")
    return paths


def read_config(path: Path) -> ModelConfig:
    try:
        return text_format.Parse(path.read_text("utf-8-sig"), model_config_pb2.ModelConfig())
    except (OSError, ValueError, text_format.ParseError) as error:
        raise SetupError(f"{path} does not parse: {error}") from None


def built_engine(repository: Path, config: ModelConfig) -> BuiltEngine:
    return BuiltEngine.read(repository.parent / parameter(config, ENGINE_PARAMETER))


@dataclass(frozen=True, slots=True)
class Topology:
    """How many Triton processes a repository needs."""

    engines: int = 0
    """Compiled ones. Several in one server need TensorRT-LLM's orchestrator."""
    ranks: int = 1
    parallel_model: str = ""
    """The one model that the ranks after the first load."""


def read_topology(repository: Path) -> Topology:
    engines, ranks = 0, {}
    for path in config_paths(repository):
        config = read_config(path)
        if config.backend == BACKEND:
            engines += 1
            ranks[path.parent.name] = built_engine(repository, config).ranks
        else:
            sizes = (
                parameter(config, f"{kind}_parallel") or "1" for kind in ("tensor", "pipeline")
            )
            ranks[path.parent.name] = int(next(sizes)) * int(next(sizes))
    widest = max(ranks, key=ranks.__getitem__)
    return Topology(engines, 1 if engines > 1 else ranks[widest], widest)
