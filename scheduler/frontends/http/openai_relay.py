"""Between two OpenAI ends: fields that we do not know pass through, both ways."""

import re
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

from headrace.core.requests import Finish
from headrace.scheduler.answers import CHARS_PER_TOKEN
from headrace.scheduler.caller import Caller
from headrace.scheduler.frontends.http.exchange import Json, event, send_events
from headrace.scheduler.policy.objectives import Timing
from headrace.scheduler.relay import Relay
from headrace.scheduler.replica import HostedModel
from headrace.scheduler.service import Service, Visit
from headrace.scheduler.upstreams.openai import DONE, OpenAiCall, parse_object

_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')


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
    name, streams = body["model"], bool(body.get("stream"))
    options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
    if streams:  # it counts for us, whether or not the client wants to know
        body = body | {"stream_options": options | {"include_usage": True}}

    def start(host: HostedModel) -> OpenAiCall:
        return host.openai.post(path, body | {"model": host.name}, caller.deadline_s)

    with Visit(service, name, caller):
        job, timing, usage = (
            caller.job(1 + prompt_tokens, streams=streams),
            Timing(streams),
            dict[str, Any](),
        )
        job.objectives = service.config.objectives(name) if path != "embeddings" else None
        caller.charge(job.prompt_tokens)
        try:
            with Relay(service.placement, name, job, start) as relay:
                while datas := await relay.read():
                    timing.record(
                        len(datas) if streams else len(datas[0]) // CHARS_PER_TOKEN,
                        caller.elapsed_s,
                    )
                    if _HAS_USAGE.search(datas[-1]) and isinstance(
                        (last := parse_object(datas[-1])).get("usage"), dict
                    ):
                        usage = last["usage"]
                        if streams and not last.get("choices") and not options.get("include_usage"):
                            datas.pop()
                    if datas:
                        yield b"".join(map(event, datas)) if streams else datas[0]
        finally:
            finish = _counted(
                usage, job.prompt_tokens, 0 if path == "embeddings" else timing.tokens
            )
            caller.charge(finish.input_tokens + finish.output_tokens - job.prompt_tokens)
        timing.tokens, met = finish.output_tokens, None
        if job.objectives:
            met = timing.meets(
                job.objectives, relay.host.load.pace.costs.idle_prefill_s(job.prompt_tokens)
            )
        service.metrics.answered(name, timing, finish, met)
    if streams:
        yield event(DONE)


def _counted(usage: Json, input_estimate: int, output_estimate: int) -> Finish:
    counts = (
        usage.get("prompt_tokens"),
        usage.get("completion_tokens", None if output_estimate else 0),
    )
    if isinstance(counts[0], int) and isinstance(counts[1], int):
        return Finish("stop", counts[0], counts[1])
    return Finish("stop", input_estimate, output_estimate, estimated=True)
