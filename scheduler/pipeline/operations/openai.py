"""Between two OpenAI ends: fields that we do not know pass through, both ways."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiohttp import web

from headrace.core.errors import RequestError
from headrace.core.requests import Finish
from headrace.scheduler.fleet.replica import HostedModel
from headrace.scheduler.frontends.exchange import Json, event, send_events
from headrace.scheduler.frontends.service import Service, Visit
from headrace.scheduler.pipeline.attempts import Relay
from headrace.scheduler.pipeline.caller import Caller
from headrace.scheduler.pipeline.operations.text import CHARS_PER_TOKEN
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.upstreams.openai.requests import text_of
from headrace.scheduler.upstreams.openai.upstream import DONE, OpenAiCall, parse_object

_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_COMPARED_EVENTS = 128


async def forward(
    service: Service, request: web.Request, path: str, body: Json, caller: Caller
) -> web.StreamResponse:
    pieces = _pieces(service, path, body, request.content.total_bytes // CHARS_PER_TOKEN, caller)
    if body.get("stream"):
        return await send_events(request, caller, pieces)
    (answer,) = [each async for each in pieces]
    return web.Response(body=answer, content_type="application/json")


async def _pieces(
    service: Service, path: str, body: Json, prompt_tokens: int, caller: Caller
) -> AsyncGenerator[bytes, None]:
    streams = bool(body.get("stream"))
    with Visit(service, body["model"], caller):
        async with aclosing(_relayed(service, path, body, prompt_tokens, caller)) as pieces:
            async for datas in pieces:
                yield b"".join(map(event, datas)) if streams else datas[0]
    if streams:
        yield event(DONE)


async def _relayed(
    service: Service, path: str, body: Json, prompt_tokens: int, caller: Caller
) -> AsyncGenerator[list[bytes], None]:
    name, streams, embeds = body["model"], bool(body.get("stream")), path == "embeddings"
    options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
    if streams:  # it counts for us, whether or not the client wants to know
        body = body | {"stream_options": options | {"include_usage": True}}

    def start(host: HostedModel) -> OpenAiCall:
        return host.openai.post(path, body | {"model": host.name}, caller.deadline_s)

    job = caller.job(1 + prompt_tokens, streams=streams)
    job.objectives = None if embeds else service.config.objectives(name)
    if isinstance(limit := body.get("max_completion_tokens") or body.get("max_tokens"), int):
        job.max_tokens = max(1, limit)
    timing, usage, said = Timing(streams), dict[str, Any](), list[bytes]()
    shadow_pool = None if embeds else service.shadows.sample(name, job)
    caller.charge(job.prompt_tokens)
    with Relay(service.placement, name, job, start) as relay:
        try:
            while datas := await relay.read():
                tokens = len(datas) if streams else len(datas[0]) // CHARS_PER_TOKEN
                timing.record(tokens, caller.elapsed_s)
                if _HAS_USAGE.search(datas[-1]) and isinstance(
                    (last := parse_object(datas[-1])).get("usage"), dict
                ):
                    usage = last["usage"]
                    if streams and not last.get("choices") and not options.get("include_usage"):
                        datas.pop()
                if shadow_pool and len(said) < _COMPARED_EVENTS:
                    said += datas
                if datas:
                    yield datas
        finally:
            relay.counts = finish = _counted(usage, job.prompt_tokens, timing.tokens * (not embeds))
            caller.charge(finish.input_tokens + finish.output_tokens - job.prompt_tokens)
    if caller.pool:
        return
    timing.tokens, met = finish.output_tokens, None
    if job.objectives:
        prefill_s = relay.host.load.pace.costs.idle_prefill_s(job.prompt_tokens)
        met = timing.meets(job.objectives, prefill_s)
    service.metrics.answered(name, timing, finish, met)
    if shadow_pool:

        async def ask(copier: Caller) -> str:
            pieces = _relayed(service, path, body, prompt_tokens, copier)
            return _text([data async for datas in pieces for data in datas])

        chars = prompt_tokens * CHARS_PER_TOKEN
        service.shadows.send(name, shadow_pool, caller, chars, _text(said), ask)


def _text(datas: list[bytes]) -> str:
    try:
        choices = (parse_object(data).get("choices") for data in datas[:_COMPARED_EVENTS])
        return "".join(text_of(each[0]) for each in choices if each)
    except (RequestError, AttributeError, KeyError, TypeError):
        return ""


def _counted(usage: Json, input_estimate: int, output_estimate: int) -> Finish:
    counts = (
        usage.get("prompt_tokens"),
        usage.get("completion_tokens", None if output_estimate else 0),
    )
    if isinstance(counts[0], int) and isinstance(counts[1], int):
        return Finish("stop", counts[0], counts[1])
    return Finish("stop", input_estimate, output_estimate, estimated=True)
