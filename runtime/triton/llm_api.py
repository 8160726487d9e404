"""TensorRT-LLM's `LLM` class as a Triton model with the token contract."""

import importlib
import os
import signal
from typing import Any, NoReturn

from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.core.hub import fetch_llm
from headrace.runtime.llm_api.checkpoint import environment_for
from headrace.runtime.llm_api.engine import LlmApiEngine
from headrace.runtime.settings import LlmApiSettings
from headrace.runtime.triton import backend
from headrace.runtime.triton.engine_loop import EngineModel


class LlmApiModel(EngineModel):
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(LlmApiSettings, arguments), arguments)
        folder = fetch_llm(settings)
        extra: dict[str, Any] = {}
        if (ranks := settings.tensor_parallel * settings.pipeline_parallel) > 1:
            os.environ.update(environment_for(Architecture.find(folder)))
            extra["_mpi_session"] = _join_ranks(ranks)
        self._engine = LlmApiEngine(
            folder, settings, backend.adapter_folders(settings, arguments), **extra
        )
        self.serve(self._engine, settings.max_queue_size, arguments)

    def finalize(self) -> None:
        super().finalize()
        self._engine.close()


def _join_ranks(ranks: int) -> Any:
    """mpirun has started a server for each rank. All but the first are LLM's workers."""
    # The import is an MPI collective, so every rank makes it before any waits for another.
    api = importlib.import_module("tensorrt_llm.llmapi")
    mpi = importlib.import_module("mpi4py.MPI")
    if (started := mpi.COMM_WORLD.Get_size()) != ranks:
        raise SetupError(
            f"this model spans {ranks} ranks, and {started} started; "
            "start it with `headrace repository launch`"
        )
    if mpi.COMM_WORLD.Get_rank():
        _work_for_first_rank(mpi)
    return api.MpiCommSession(comm=mpi.COMM_WORLD, n_workers=ranks)


def _work_for_first_rank(mpi: Any) -> NoReturn:
    with importlib.import_module("mpi4py.futures").MPICommExecutor(mpi.COMM_WORLD):
        pass  # reached once the first rank has shut down
    mpi.Finalize()  # the first rank waits for this as it exits
    # The launcher ends this rank. An exit would make mpirun kill the first as it unloads, and a
    # return would let this server open the ports with a model that cannot answer.
    while True:
        signal.pause()
