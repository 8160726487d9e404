"""`headrace plan`"""

import math
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from headrace.control.reports.pages import Rows, print_table, write_page
from headrace.control.reports.plots import line_plot
from headrace.control.simulation.planning import Candidate, Option, appraise
from headrace.control.simulation.profiles import find_profile, h100_profiles
from headrace.control.terminal import console, notes, print_json
from headrace.control.traffic.choice import choose_requests, choose_standard, require_objectives
from headrace.control.traffic.workloads import Request
from headrace.core.config.hybrid import Price
from headrace.core.config.sections import Objectives
from headrace.core.errors import ConfigError, suggest

_REQUESTS = 10_000
_SHORT_REQUESTS = 30_000  # or the replay would end before a queue had formed


def plan(
    model: str,
    trace: Path | None,
    workload: str | None,
    count: int | None,
    measured: tuple[tuple[int, Path], ...],
    peak_rps: float | None,
    usd_per_gpu_hour: float,
    vendor_price: tuple[float, float] | None,
    html: Path | None,
    *,
    poisson: bool,
    seed: int,
    as_json: bool,
    **limits: float | None,
) -> None:
    require_objectives(standard := choose_standard(None, **limits), "a plan")
    candidates = _candidates(model.lower(), measured)
    most = count or (_SHORT_REQUESTS if workload == "grammar" else _REQUESTS)
    requests = choose_requests(
        trace, workload, count or most * bool(workload), poisson=poisson, seed=seed
    )
    peak_rps = peak_rps or (_busiest_minute_rps(requests) if trace else None)
    requests = requests[:most]
    judge = partial(
        appraise,
        requests=requests,
        objectives=standard.objectives,
        usd_per_gpu_hour=usd_per_gpu_hour,
        peak_rps=peak_rps,
        plotted=bool(html),
    )
    workers = min(len(candidates), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers) as pool:
        pending = pool.map(judge, candidates)
        with notes.status(f"simulating {len(candidates)} deployments"):
            options = sorted(pending, key=lambda each: each.usd_per_million_tokens or math.inf)

    best = options[0] if options[0].usd_per_million_tokens else None
    vendor_usd = _vendor_usd(requests, *vendor_price) if vendor_price else None
    config = _config(model, best, standard.objectives, usd_per_gpu_hour) if best else None
    remarks = _remarks(best, len(requests), usd_per_gpu_hour, peak_rps, vendor_usd)
    if html:
        curves = {_label(each): each.curve for each in options if each.curve}
        plot = line_plot(
            "Cost against latency, as the load rises",
            "median answer, ms",
            "$ a million tokens",
            curves,
        )
        write_page(html, f"Deploying {model}", " ".join(remarks), _table(options), [plot])
    if as_json:
        found = {
            "peak_rps": peak_rps,
            "vendor_usd_per_million_tokens": vendor_usd,
            "config": config,
        }
        print_json({"simulated": True, "options": list(map(asdict, options)), **found})
    else:
        print_table(_table(options))
        console.print("\n".join(remarks), soft_wrap=True)
        if config:
            print("\n" + yaml.safe_dump(config, sort_keys=False, default_flow_style=None), end="")


def _candidates(model: str, measured: Sequence[tuple[int, Path]]) -> list[Candidate]:
    found = [
        Candidate(str(path), None, gpus, find_profile(str(path)), is_estimate=False)
        for gpus, path in measured
    ]
    profiles = h100_profiles()
    for name, profile in profiles.items():
        known, parallel, precision = name.split(":")
        if known == model:
            found.append(Candidate(name, precision, int(parallel.removeprefix("tp")), profile))
    if not found:
        models = {name.partition(":")[0] for name in profiles}
        raise ConfigError(f"there is no profile of {model!r}; {suggest(model, models)}")
    return found


def _busiest_minute_rps(requests: Sequence[Request]) -> float:
    return max(Counter(each.at_s // 60 for each in requests).values()) / min(60, requests[-1].at_s)


def _vendor_usd(requests: Sequence[Request], input_usd: float, output_usd: float) -> float:
    price = Price(usd_per_million_input_tokens=input_usd, usd_per_million_output_tokens=output_usd)
    read, written = (
        sum(each.prompt_tokens for each in requests),
        sum(each.output_tokens for each in requests),
    )
    return price.of_tokens(read, written) / (read + written) * 1e6


def _label(option: Option) -> str:
    return f"{option.precision or option.profile}:tp{option.tensor_parallel}"


def _table(options: Sequence[Option]) -> Rows:
    columns = {
        "$/M tokens": ("usd_per_million_tokens", ".4f"),
        "requests/s a replica": ("requests_per_s_per_replica", ".1f"),
        "replicas at peak": ("replicas_at_peak", "d"),
        "first token P99 ms": ("first_token_p99_ms", ".0f"),
        "tokens/s a user": ("tokens_per_s_per_user", ".0f"),
    }
    rows = [["", *columns]]
    for option in options:
        values = ((getattr(option, key), form) for key, form in columns.values())
        cells = ("-" if value is None else format(value, form) for value, form in values)
        rows.append([_label(option) + "*" * option.is_estimate, *cells])
    return rows


def _remarks(
    best: Option | None,
    count: int,
    usd_per_gpu_hour: float,
    peak_rps: float | None,
    vendor_usd: float | None,
) -> list[str]:
    peak = (
        f"The peak is {peak_rps:,.1f} requests/s." if peak_rps else "Give --peak-rps for replicas."
    )
    remarks = [
        f"Simulated: {count:,} requests, at capacity and ${usd_per_gpu_hour:g} a GPU-hour. {peak}",
        "* Its step times are estimates. `headrace ramp --save-profile` measures your own.",
    ]
    if best is None:
        remarks.append(
            "Nothing meets these objectives, even when idle. Loosen them, or try a smaller model."
        )
    if vendor_usd:
        remarks.append(f"The vendor would charge ${vendor_usd:.4f} a million tokens.")
        if (
            best
            and best.usd_per_million_tokens
            and (share := best.usd_per_million_tokens / vendor_usd) < 1
        ):
            remarks.append(
                f"Hosting is cheaper if its GPUs average over {share:.0%} of their capacity."
            )
    return remarks


def _config(
    model: str, best: Option, objectives: Objectives, usd_per_gpu_hour: float
) -> dict[str, Any]:
    engine: dict[str, Any] = {"runtime": "tensorrt-llm", "tensor_parallel": best.tensor_parallel}
    if best.precision == "fp8":
        engine["quantization"] = {"recipe": "per-channel"}
    most = 2 * (best.replicas_at_peak or 4)
    pool = {
        "kubernetes": {},
        "autoscale": {"concurrency": max(0.1, round(best.concurrency or 0, 1)), "max": most},
        "price": {"usd_per_gpu_hour": usd_per_gpu_hour},
    }
    slo = objectives.model_dump(exclude_none=True)
    return {
        "models": {
            model: {
                "source": "YOUR-CHECKPOINT",
                "slo": slo,
                "engine": engine,
                "pools": {"h100": pool},
            }
        }
    }
