"""TensorRT-LLM's `LLM` class as an engine, for the same Triton adapter as the built-in one.

`LLM` batches in processes of its own. An event loop here reads each request's results, and
`step` hands over whatever has arrived.
"""

import asyncio
import importlib
import queue
import threading
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.core.checkpoint import Architecture
from headrace.core.errors import Code, InvalidRequest, RequestError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.interface import EngineStats, Progress, extend, new_sequence
from headrace.runtime.engine.sequence import Sequence
from headrace.runtime.settings import LlmApiSettings

_STEP_S = 0.002  # the longest that a new request waits to be noticed
_STATS_PERIOD_S = 0.1
_DRAFT_TOKENS = 4
_MATCHED_TOKENS = 3


def llm_arguments(folder: Path, settings: LlmApiSettings) -> dict[str, Any]:
    api = importlib.import_module("tensorrt_llm.llmapi")
    arguments = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "trust_remote_code": False,
        "tensor_parallel_size": settings.tensor_parallel,
        "pipeline_parallel_size": settings.pipeline_parallel,
        "max_batch_size": settings.max_batch_size,
        "max_seq_len": settings.context_tokens,
        "max_num_tokens": settings.max_batch_tokens,
        "enable_chunked_prefill": True,
        "enable_iter_perf_stats": True,
        "kv_cache_config": api.KvCacheConfig(
            enable_block_reuse=settings.prefix_reuse, max_tokens=settings.kv_cache_tokens
        ),
    }
    if settings.speculation:
        # A public pool would draft one client's answer from another's text.
        arguments["speculative_config"] = api.NGramDecodingConfig(
            max_draft_len=_DRAFT_TOKENS,
            max_matching_ngram_size=_MATCHED_TOKENS,
            is_public_pool=False,
        )
        arguments["disable_overlap_scheduler"] = True
    return arguments


def sampling_arguments(request: TokenRequest) -> dict[str, Any]:
    if any(len(each) > 1 for each in request.banned_sequences):
        raise InvalidRequest("this runtime takes only bad_words that are a single token")
    sampling = request.sampling
    arguments = {
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens or None,
        "end_id": -1 if request.end_id is None else request.end_id,
        "bad_token_ids": [each[0] for each in request.banned_sequences] or None,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "detokenize": False,
    }
    if sampling.greedy:
        return arguments | {"top_k": 1}
    return arguments | {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or None,
        "top_p": sampling.top_p,
        "seed": sampling.seed,
    }


class LlmApiEngine:
    def __init__(self, folder: Path, settings: LlmApiSettings, **extra: Any) -> None:
        self._library = importlib.import_module("tensorrt_llm")
        self._llm = self._library.LLM(**llm_arguments(folder, settings), **extra)
        self._context_tokens = settings.context_tokens
        self._vocab_size = Architecture.read(folder).vocab_size
        self._steps = 0
        self._results: dict[Sequence, Any] = {}
        self._arrived: queue.SimpleQueue[Progress] = queue.SimpleQueue()
        self._stats = EngineStats(0, 0, 0, settings.max_batch_size, 0, 0, 0, 0)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="llm-api", daemon=True).start()
        self._watching = asyncio.run_coroutine_threadsafe(self._watch_stats(), self._loop)

    @property
    def busy(self) -> bool:
        return bool(self._results)

    def add(self, request: TokenRequest) -> Sequence:
        sequence = new_sequence(request, self._context_tokens, self._vocab_size)
        arguments = sampling_arguments(sequence.request)
        self._results[sequence] = self._on_loop(self._submit(sequence, arguments))
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        if submitted := self._results.pop(sequence, None):
            self._loop.call_soon_threadsafe(submitted[0].abort)

    def step(self) -> list[Progress]:
        arrived = []
        with suppress(queue.Empty):
            arrived.append(self._arrived.get(timeout=_STEP_S))
            arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        self._steps += bool(arrived)
        # Lazily, since one result may end the answer that the next belongs to.
        return [self._apply(each) for each in arrived if each.sequence in self._results]

    def stats(self) -> EngineStats:
        """`LLM` reports only as it iterates, so the requests are counted here."""
        active = len(self._results)
        running = min(active, self._stats.max_batch_size)
        free_blocks = self._stats.free_blocks if active else self._stats.blocks
        return replace(
            self._stats,
            running=running,
            waiting=active - running,
            free_blocks=free_blocks,
            steps=self._steps,
        )

    def close(self) -> None:
        self._watching.cancel()
        self._llm.shutdown()

    def _apply(self, arrived: Progress) -> Progress:
        progress = extend(arrived.sequence, arrived.tokens)
        if arrived.finished:
            del self._results[arrived.sequence]
            return replace(progress, finished=True, error=arrived.error)
        if progress.finished:  # by a stop sequence, which only we look for
            self.cancel(arrived.sequence)
        return progress

    def _on_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _submit(self, sequence: Sequence, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """A result can be awaited only if it was made on a running loop."""
        try:
            parameters = self._library.SamplingParams(**arguments)
            result = self._llm.generate_async(sequence.request.prompt, parameters, streaming=True)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        return result, asyncio.create_task(self._read(sequence, result))

    async def _read(self, sequence: Sequence, result: Any) -> None:
        seen = 0
        try:
            async for output in result:
                tokens = output.outputs[0].token_ids  # the whole answer so far
                self._arrived.put(Progress(sequence, tokens[seen:], output.finished))
                seen = len(tokens)
        except Exception as error:  # the library raises whatever its workers did
            failure = RequestError(Code.INTERNAL, f"the engine failed: {error}")
            self._arrived.put(Progress(sequence, [], finished=True, error=failure))

    async def _watch_stats(self) -> None:
        while True:
            await asyncio.sleep(_STATS_PERIOD_S)
            if not self._results:
                continue
            with suppress(IndexError):  # how some versions say that there are no more
                async for each in self._llm.get_stats_async(_STATS_PERIOD_S):
                    cache = each["kvCacheStats"]
                    self._stats = replace(
                        self._stats,
                        blocks=cache["maxNumBlocks"],
                        free_blocks=cache["freeNumBlocks"],
                        reused_blocks=cache["reusedBlocks"],
                        block_tokens=cache["tokensPerBlock"],
                    )
