"""`headrace cost`"""

import math
import re
import time
from collections import defaultdict
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from headrace.control.config_file import load_config
from headrace.control.costs.ledger import Ledger
from headrace.control.costs.statement import (
    DIMENSIONS,
    BreakEven,
    Cost,
    break_evens,
    costs_between,
    grouped,
)
from headrace.control.plane.state import State
from headrace.control.reports.pages import Rows, print_table, write_csv, write_page
from headrace.control.reports.plots import line_plot
from headrace.control.reports.rollouts import moment
from headrace.control.terminal import console, print_json, printable
from headrace.core.config.schema import Config
from headrace.core.errors import ConfigError, SetupError, suggest
from headrace.scheduler.telemetry.reports import base_of

_UNITS_S = {"m": 60, "h": 3600, "d": 86400, "w": 604800}
_PLOTTED_STEPS = 84
_SHOWN_GAPS = 10


def cost(
    config_path: Path | None,
    since: str | None,
    until: str | None,
    by: str,
    csv: Path | None,
    html: Path | None,
    *,
    as_json: bool,
) -> None:
    config, dimensions = load_config(config_path), _dimensions(by)
    with State(config.control) as state, state.transaction("DEFERRED"):
        ledger = Ledger(state.db)
        if (extent := ledger.extent()) is None:
            raise SetupError("no gateway has reported yet")
        # Usage is kept by the minute, so a period is whole minutes.
        start_s = _read_time("--since", since) // 60 * 60 if since else extent[0]
        end_s = min(_read_time("--until", until) // 60 * 60, time.time()) if until else extent[1]
        if start_s >= end_s:
            first, last = map(moment, extent)
            raise ConfigError(f"the period is empty; the ledger runs from {first} to {last}")
        costs, gaps = costs_between(ledger, start_s // 60 * 60, end_s), ledger.gaps(start_s, end_s)
        plots = _plots(ledger, start_s // 60 * 60, end_s) if html else []

    rows, evens = grouped(costs, dimensions), break_evens(costs, config, end_s - start_s)
    report = {
        "since": moment(start_s),
        "until": moment(end_s),
        "usd": sum(each.usd for each in rows),
        "rows": [_record(each, dimensions) for each in rows],
        "break_even": list(map(asdict, evens)),
        "unpriced": _unpriced(costs, config),
        "gaps": [
            {"since": moment(each.start_s), "until": moment(each.end_s), "reason": each.reason}
            for each in gaps
        ],
    }
    table, remarks = _table(rows, dimensions), _remarks(report, evens)
    if csv:
        header = _record(Cost("", "", "", ""), dimensions)
        write_csv(csv, [list(header), *(list(_record(each, dimensions).values()) for each in rows)])
    if html:
        write_page(html, "Cost", " ".join(remarks), table, [*plots, *map(_break_even_plot, evens)])
    if as_json:
        print_json(report)
    else:
        print_table(table)
        console.print(printable("\n".join(remarks)), soft_wrap=True)


def _dimensions(text: str) -> list[str]:
    names = [each.strip().lower() for each in text.split(",")]
    if unknown := [each for each in names if each not in DIMENSIONS]:
        raise ConfigError(f"--by has {unknown[0]!r}; {suggest(unknown[0], DIMENSIONS)}")
    return [each for each in DIMENSIONS if each in names]


def _read_time(option: str, text: str) -> float:
    if ago := re.fullmatch(r"(\d{1,6})([mhdw])", text):
        return max(0, time.time() - int(ago[1]) * _UNITS_S[ago[2]])
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"{option} takes a time such as 2026-01-31T18:00, or an age such as 7d"
        ) from None
    return max(0, (given if given.tzinfo else given.replace(tzinfo=UTC)).timestamp())


def _record(cost: Cost, dimensions: list[str]) -> dict[str, Any]:
    record = {
        key: value
        for key, value in asdict(cost).items()
        if key in dimensions or key not in DIMENSIONS
    }
    derived = ("usd", "usd_per_million_tokens", "usd_per_million_requests")
    return record | {key: getattr(cost, key) for key in derived}


def _unpriced(costs: list[Cost], config: Config) -> list[str]:
    """Pools that did work for nothing, and were not said to be free."""
    found = []
    for each in grouped(costs, ("model", "pool")):
        price = config.price(base_of(each.model), each.pool)
        is_free = price and not any(price.model_dump(exclude={"gpus"}).values())
        if each.tokens and not each.usd and not is_free:
            found.append(f"{base_of(each.model)}/{each.pool}")
    return list(dict.fromkeys(found))


def _usd(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:,.2f}" if not 0 < amount < 1 else f"{amount:.4f}"


def _table(costs: list[Cost], dimensions: list[str]) -> Rows:
    def cells(cost: Cost) -> list[str]:
        name = " / ".join(filter(None, (getattr(cost, each) for each in dimensions))) or "-"
        amounts = (cost.usd, cost.usd_per_million_tokens, cost.usd_per_million_requests)
        counts = (f"{cost.requests:,}", f"{cost.tokens:,}", f"{cost.gpu_hours:,.2f}")
        return [
            name + f" ({cost.purpose})" * (cost.purpose != "served"),
            *counts,
            *map(_usd, amounts),
        ]

    header = [" / ".join(dimensions), "requests", "tokens", "GPU h", "$", "$/M tokens", "$/M req."]
    return [header, *map(cells, costs)]


def _remarks(report: dict[str, Any], evens: list[BreakEven]) -> list[str]:
    remarks = [f"${_usd(report['usd'])} in all, from {report['since']} to {report['until']}."]
    remarks += [
        f"{each.model}: hosting {each.pool} beats {each.vendor} above {each.requests_per_s:,.1f} "
        f"requests/s on average. The period had {each.observed_requests_per_s:,.1f}."
        for each in evens
    ]
    if estimated := sum(each["estimated_tokens"] for each in report["rows"]):
        remarks.append(f"{estimated:,} of the tokens are estimates.")
    if report["unpriced"]:
        remarks.append(f"These had no price, and count as free: {', '.join(report['unpriced'])}.")
    gaps = report["gaps"]
    remarks += [
        "Gap from {since} to {until}: {reason}.".format(**each) for each in gaps[:_SHOWN_GAPS]
    ]
    if len(gaps) > _SHOWN_GAPS:
        remarks.append(f"There are {len(gaps) - _SHOWN_GAPS} more gaps; --json lists them all.")
    return remarks


def _plots(ledger: Ledger, start_s: float, end_s: float) -> list[str]:
    step_s = 60 * math.ceil((end_s - start_s) / _PLOTTED_STEPS / 60)
    spending: dict[str, dict[float, float]] = defaultdict(lambda: defaultdict(float))
    prices: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for at_s in range(int(start_s), math.ceil(end_s), step_s):
        hour, until_s = (at_s - start_s) / 3600, min(at_s + step_s, end_s)
        for each in grouped(costs_between(ledger, at_s, until_s), ("model", "pool")):
            name = f"{each.model}/{each.pool}"
            spending[name][hour] += each.usd * 3600 / (until_s - at_s)
            if each.purpose == "served" and each.usd_per_million_tokens:
                prices[name].append((hour, each.usd_per_million_tokens))
    across, rates = (
        f"hours from {moment(start_s)}",
        {name: list(each.items()) for name, each in spending.items()},
    )
    return [
        line_plot("Spending", across, "$ an hour", rates),
        line_plot("Cost of a million tokens", across, "$", prices),
    ]


def _break_even_plot(even: BreakEven) -> str:
    rates = (0, even.requests_per_s, max(2 * even.requests_per_s, even.observed_requests_per_s))
    lines = {
        even.pool: [(rate, even.hosted_usd_per_hour) for rate in rates],
        even.vendor: [(rate, rate * 3600 * even.vendor_usd_per_request) for rate in rates],
    }
    return line_plot(f"Where hosting {even.model} breaks even", "requests/s", "$ an hour", lines)
