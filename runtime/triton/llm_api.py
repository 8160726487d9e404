"""TensorRT-LLM's `LLM` class as a Triton model with the token contract."""

import importlib
import os
from typing import Any

from headrace.core.hub import fetch_llm
from headrace.runtime.llm_api import LlmApiEngine
from headrace.runtime.settings import LlmApiSettings
from headrace.runtime.triton import backend
from headrace.runtime.triton.engine_loop import EngineModel


class LlmApiModel(EngineModel):
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(LlmApiSettings, arguments), arguments)
        extra: dict[str, Any] = {}
        if (ranks := settings.tensor_parallel * settings.pipeline_parallel) > 1:
            # mpirun has started a server for each rank. All but the first are LLM's workers.
            world = importlib.import_module("mpi4py.MPI").COMM_WORLD
            if world.Get_rank():
                with importlib.import_module("mpi4py.futures").MPICommExecutor(world):
                    os._exit(0)  # reached once the first rank has shut down
            api = importlib.import_module("tensorrt_llm.llmapi")
            extra["_mpi_session"] = api.MpiCommSession(comm=world, n_workers=ranks)
        self._engine = LlmApiEngine(fetch_llm(settings), settings, **extra)
        self.serve(self._engine, settings.max_queue_size, arguments)

    def finalize(self) -> None:
        super().finalize()
        self._engine.close()
