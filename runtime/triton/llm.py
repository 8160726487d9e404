"""The built-in engine as a Triton model."""

import os

from headrace.core.hub import fetch_llm
from headrace.runtime.engine.options import EngineOptions
from headrace.runtime.engine.process import EngineProcess
from headrace.runtime.settings import GPU_SHARE_VARIABLE, LlmSettings
from headrace.runtime.triton import backend
from headrace.runtime.triton.engine_loop import EngineModel


class LlmModel(EngineModel):
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(LlmSettings, arguments), arguments)
        options = EngineOptions(
            **settings.model_dump(
                exclude={"adapters", "source", "revision", "max_queue_size", "token_group_ms"}
            ),
            adapters=backend.adapter_folders(settings, arguments),
            gpu_memory_share=float(os.environ.get(GPU_SHARE_VARIABLE, "1")),
        )
        self._engine = EngineProcess(fetch_llm(settings), options, settings.token_group_ms / 1000)
        self.serve(self._engine, settings.max_queue_size, arguments)

    def finalize(self) -> None:
        super().finalize()
        self._engine.close()
