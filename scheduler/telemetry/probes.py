"""Asking a round of the control process's probes, as a client would."""

import asyncio
import time
from contextlib import suppress

from headrace.core.contracts.encoders import EMBEDDING
from headrace.core.contracts.rerankers import RerankRequest
from headrace.core.errors import RequestError
from headrace.core.requests import Message, TextRequest
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operations.encoding import EncodeOperation
from headrace.scheduler.pipeline.operations.reranking import RerankOperation
from headrace.scheduler.pipeline.operations.text import TextOperation
from headrace.scheduler.pipeline.serve import Pipeline
from headrace.scheduler.telemetry.reports import Answers, Round

_TIMEOUT_S = 60.0  # for a whole round
_AT_ONCE = 8
_OTHER_DOCUMENTS = (
    "The train leaves at nine, and takes two hours to reach the coast.",
    "Stir the flour into the butter, and add the milk a little at a time.",
    "The court ruled that the contract had ended in May.",
)


async def ask_round(pipeline: Pipeline, asked: Round) -> Answers:
    ask = _ask_for_a_vector if asked.model in pipeline.config.embedders else _ask_for_text
    if asked.model in pipeline.config.rerankers:
        ask = _ask_for_scores
    deadline_s = time.monotonic() + _TIMEOUT_S

    async def answer(pool: str, prompt: str, turn: asyncio.Semaphore) -> str | None:
        async with turn:
            with suppress(RequestError):
                if (now_s := time.monotonic()) < deadline_s:
                    caller = Caller(now_s, deadline_s, pool=pool, purpose="probe")
                    return await ask(pipeline, caller, asked, prompt)
        return None

    async def answers(pool: str) -> list[str | None]:
        turn = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(answer(pool, each, turn) for each in asked.prompts))

    return dict(zip(asked.pools, await asyncio.gather(*map(answers, asked.pools)), strict=True))


async def _ask_for_text(pipeline: Pipeline, caller: Caller, asked: Round, prompt: str) -> str:
    catalog = pipeline.catalog
    route = catalog.route_model(asked.model)
    if asked.intent in pipeline.config.intents:
        route = catalog.route_intent(asked.intent)
    codec = catalog.codec(asked.model)
    chats = codec is None or codec.chat is not None
    messages = (Message(role="user", content=prompt),) if chats else ()
    request = TextRequest(prompt, asked.max_tokens, messages=messages)
    events, _ = await pipeline.whole(
        asked.model, caller, lambda: TextOperation(pipeline, caller, route, request)
    )
    return "".join(each.text for each in events)


async def _ask_for_a_vector(pipeline: Pipeline, caller: Caller, asked: Round, prompt: str) -> str:
    (outputs,), _ = await pipeline.whole(
        asked.model, caller, lambda: EncodeOperation(caller, asked.model, [prompt])
    )
    return " ".join(f"{each:.2g}" for each in outputs[EMBEDDING.name].values)


async def _ask_for_scores(pipeline: Pipeline, caller: Caller, asked: Round, prompt: str) -> str:
    """The prompt's start is the query, and the whole of it is the first of the documents."""
    request = RerankRequest(prompt[: 1 + len(prompt) // 3], [prompt, *_OTHER_DOCUMENTS])
    (scored,), _ = await pipeline.whole(
        asked.model, caller, lambda: RerankOperation(caller, asked.model, request)
    )
    return " ".join(f"{each:.4g}" for each in scored.scores)
