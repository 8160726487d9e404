"""Reading load from a Triton server's Prometheus page."""

import math
import re
import statistics
from collections import defaultdict

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from headrace.scheduler.policy.load import EngineGauges, Scrape

_TIMEOUT = aiohttp.ClientTimeout(total=2)
# The parser takes 16 microseconds a line, so it gets only these.
_WANTED = re.compile(
    r"^(?:nv_gpu_utilization[{ ]"
    r'|nv_trt_llm_request_metrics\{.*"(?:active|max)"'
    r'|nv_trt_llm_general_metrics\{.*"iteration_counter"'
    r'|nv_trt_llm_kv_cache_block_metrics\{.*"(?:used|max|tokens_per)").*',
    re.MULTILINE,
)


async def scrape(session: aiohttp.ClientSession, address: str) -> Scrape | None:
    """None where the page cannot be had or read."""
    try:
        url = f"http://{address}/metrics"
        async with session.get(url, timeout=_TIMEOUT, allow_redirects=False) as response:
            return parse_report(await response.text("utf-8")) if response.status == 200 else None
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None


def parse_report(page: str) -> Scrape:
    utilizations = []
    models: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for family in text_string_to_metric_families("\n".join(_WANTED.findall(page))):
        for sample in family.samples:
            labels = sample.labels
            if not 0 <= sample.value < math.inf:
                continue
            if sample.name == "nv_gpu_utilization":
                utilizations.append(sample.value)
            elif "model" in labels:
                kind = (
                    labels.get("request_type")
                    or labels.get("general_type")
                    or f"{labels.get('kv_cache_block_type')} blocks"
                )
                models[labels["model"]][kind] += sample.value  # over its versions
    engines = {name: _gauges(values) for name, values in models.items() if _has_run(values)}
    return Scrape(engines, statistics.fmean(utilizations) if utilizations else None)


def _has_run(values: dict[str, float]) -> bool:
    """Until its first request TensorRT-LLM reports zero for everything, its limits included."""
    return "active" in values and (values["active"] > 0 or values.get("max") != 0)


def _gauges(values: dict[str, float]) -> EngineGauges:
    blocks, used = values.get("max blocks"), values.get("used blocks")
    return EngineGauges(
        active_requests=values["active"],
        kv_share=used / blocks if blocks and used is not None else None,
        steps=values.get("iteration_counter", 0),
        max_requests=values.get("max") or math.inf,
        kv_capacity_tokens=(blocks or 0) * values.get("tokens_per blocks", 0) or math.inf,
    )
