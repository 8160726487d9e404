"""The built-in engine as a Triton model."""

import os

from headrace.core.hub import fetch_llm
from headrace.runtime.engine.loading import EngineOptions, load_engine
from headrace.runtime.settings import GPU_SHARE_VARIABLE, LlmSettings
from headrace.runtime.triton import backend
from headrace.runtime.triton.engine_loop import EngineModel


class LlmModel(EngineModel):
    def initialize(self, arguments: backend.Arguments) -> None:
        settings = backend.locate(backend.read_settings(LlmSettings, arguments), arguments)
        options = EngineOptions(
            **settings.model_dump(exclude={"source", "revision", "max_queue_size"}),
            gpu_memory_share=float(os.environ.get(GPU_SHARE_VARIABLE, "1")),
        )
        self.serve(load_engine(fetch_llm(settings), options), settings.max_queue_size, arguments)
