"""Real requests to a Triton server that no client has used yet."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

from headrace.builders.build.llm_plan import LlmPlan
from headrace.builders.build.plan import BuildPlan
from headrace.builders.build.scoring import SCORES
from headrace.builders.quality.report import Measures
from headrace.builders.quality.scores import OWN_TEXTS, Scores, read_windows
from headrace.builders.quality.served import served_measures
from headrace.control.local.server import run_triton
from headrace.core.config.schema import Config
from headrace.core.contracts import rerankers
from headrace.core.contracts.encoders import write_texts
from headrace.core.contracts.tensors import Tensor
from headrace.core.errors import RequestError, SetupError
from headrace.core.names import flat_name
from headrace.core.requests import TokenRequest
from headrace.core.text.codec import TextCodec
from headrace.runtime.settings import GPU_SHARE_VARIABLE
from headrace.scheduler.upstreams.triton import wire
from headrace.scheduler.upstreams.triton.client import TritonClient

_WARM_UP_TIMEOUT_S = 300


async def warm_up(address: str, config: Config, pool: str) -> None:
    llms = config.llms_in(pool)
    adapters = {each: name for name, llm in llms.items() for each in llm.adapters}
    await ask_each(address, llms, config.encoders_in(pool), adapters.items())


async def ask_each(
    address: str,
    llms: Iterable[str],
    encoders: Iterable[str],
    adapters: Iterable[tuple[str, str]] = (),
) -> None:
    """Each of `adapters` comes with its model's name."""
    client = TritonClient(address)
    deadline_s = time.monotonic() + _WARM_UP_TIMEOUT_S
    try:
        for name in map(flat_name, llms):
            await client.generate(name, TokenRequest([0], max_tokens=1), deadline_s)
        for adapter, name in adapters:
            asked = TokenRequest([0], max_tokens=1, adapter=adapter)
            await client.generate(flat_name(name), asked, deadline_s)
        for name in map(flat_name, encoders):
            request = wire.new_request(name, await _sample_for(client, name, deadline_s))
            _ = [each async for each in client.responses(request.SerializeToString(), deadline_s)]
    except RequestError as error:
        raise SetupError(f"a model failed its first request: {error}") from None
    finally:
        await client.close()


async def _sample_for(client: TritonClient, encoder: str, deadline_s: float) -> list[Tensor]:
    if rerankers.QUERY.name in await client.input_names(encoder, deadline_s):
        return rerankers.write_request(rerankers.RerankRequest("warm-up", ["warm-up"]))
    return [write_texts(["warm-up"])]


def probe_repository(plan: BuildPlan, repository: Path) -> dict[str, Measures]:
    """The gate has judged the checkpoint. This measures what the runtime makes of it."""

    async def probe() -> dict[str, Measures]:
        share = {GPU_SHARE_VARIABLE: str(0.9 / max(1, len(plan.llms)))}
        async with run_triton(repository, share) as server:
            await server.ready()
            await warm_up(address := server.address.grpc, plan.config, plan.pool)
            cache = plan.store.cache
            return {
                name: await _measured(address, name, llm, cache) for name, llm in plan.llms.items()
            }

    return asyncio.run(probe())


async def _measured(address: str, name: str, plan: LlmPlan, cache: Path) -> Measures:
    longest = (plan.llm.context_tokens or 0) - 1
    if plan.unscored and plan.source:
        texts = Path(plan.llm.gate.texts or OWN_TEXTS)
        windows = read_windows(texts, TextCodec(plan.source.folder, plan.llm.context_tokens))
        return await served_measures(address, flat_name(name), windows, None, longest)
    baseline = Scores.load(cache / plan.reference.name / SCORES)
    return await served_measures(address, flat_name(name), baseline.windows, baseline, longest)
