"""A stand-in for TensorRT-LLM's `LLM`. It answers by counting up from the prompt's last token."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

from tensorrt_llm.llmapi.llm_args import TorchLlmArgs

FAILING_TOKEN = 13


@dataclass(kw_only=True)
class SamplingParams:
    end_id: int | None = None
    max_tokens: int = 32
    min_tokens: int | None = None
    bad_token_ids: list[int] | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    detokenize: bool = True

    def __post_init__(self):
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise ValueError("require 0 <= top_p <= 1")


class Result:
    """Like the real one it yields itself, with all the tokens so far, several at a time."""

    def __init__(self, prompt, parameters):
        asyncio.get_running_loop()
        self.outputs = [SimpleNamespace(token_ids=[])]
        self.finished = self.aborted = False
        self._next, self._parameters = prompt[-1] + 1, parameters

    def abort(self):
        self.aborted = True

    async def __aiter__(self):
        tokens = self.outputs[0].token_ids
        while not self.finished:
            await asyncio.sleep(0.002)
            if self._next == FAILING_TOKEN:
                raise RuntimeError("a worker died")
            tokens.append(self._next)
            self._next += 1
            ended = tokens[-1] == self._parameters.end_id or self.aborted
            self.finished = ended or len(tokens) == self._parameters.max_tokens
            if self.finished or len(tokens) % 2 == 0:
                yield self


class LLM:
    def __init__(self, **arguments):
        self.args = TorchLlmArgs(**arguments)
        self.results = []

    def generate_async(self, inputs, sampling_params=None, *, streaming=False):
        if self.args.skip_tokenizer_init and sampling_params.end_id is None:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise ValueError("the prompt should not exceed max_num_tokens")
        self.results.append(Result(inputs, sampling_params))
        return self.results[-1]

    async def get_stats_async(self, timeout=2):
        if self.args.enable_iter_perf_stats:
            blocks = {"maxNumBlocks": 100, "freeNumBlocks": 75, "reusedBlocks": 0}
            yield {"kvCacheStats": blocks | {"tokensPerBlock": 32}}

    def shutdown(self):
        self.results.clear()
