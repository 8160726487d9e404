"""A model's traffic and its latest rollout, with the pools side by side."""

import math
from datetime import UTC, datetime
from typing import Any

from headrace.control.reports.pages import print_table
from headrace.control.rollouts.guardrails import Finding
from headrace.control.rollouts.rollout import Rollout, Stage
from headrace.control.rollouts.sequential import Interval
from headrace.control.rollouts.traffic import Traffic
from headrace.control.terminal import console
from headrace.core.config.schema import Pooled

Json = dict[str, Any]

_SHOWN_EVENTS = 8


def moment(at_s: float) -> str:
    return datetime.fromtimestamp(at_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def describe(traffic: Traffic, model: Pooled) -> Json:
    split, rollout = traffic.split(model), traffic.rollout
    return {
        "shares": {"+".join(group): share for group, share in split.shares.items()},
        "standby": ["+".join(group) for group in split.standby],
        "barred": traffic.barred,
        "rollout": _rollout(rollout) if rollout else None,
        "events": [{"time": moment(at_s), "text": text} for at_s, text in traffic.events],
    }


def print_traffic(name: str, traffic: Json) -> None:
    shares = [f"{group} {share * 100:.4g}%" for group, share in traffic["shares"].items()]
    shares += [f"{group} standing by" for group in traffic["standby"]]
    shares += [f"{pool} barred" for pool in traffic["barred"]]
    console.print(f"{name}: {', '.join(shares)}", style="bold")
    if rollout := traffic["rollout"]:
        waiting = f"; waiting for {'; '.join(rollout['awaited'])}" * bool(rollout["awaited"])
        console.print(
            f"Rollout to {rollout['candidate']}: {rollout['state']} at {rollout['stage']}{waiting}"
        )
        for stage in rollout["stages"]:
            _print_stage(stage, "+".join(rollout["control"]), rollout["candidate"])
    for event in traffic["events"][-_SHOWN_EVENTS:]:
        console.print(f"{event['time']}  {event['text']}", soft_wrap=True)


def _rollout(rollout: Rollout) -> Json:
    return {
        "candidate": rollout.candidate,
        "control": rollout.control,
        "state": rollout.state,
        "reason": rollout.reason,
        "stage": rollout.stage.name,
        "awaited": rollout.awaited() if rollout.is_active else [],
        "stages": [_stage(rollout, each) for each in rollout.stages[:-1] if each.began_s],
    }


def _stage(rollout: Rollout, stage: Stage) -> Json:
    control, candidate = stage.evidence.control, stage.evidence.candidate
    return {
        "name": stage.name,
        "requests": {
            "control": control.answered + control.failed,
            "candidate": candidate.answered + candidate.failed,
        },
        "agreement": candidate.agreement / candidate.compared if candidate.compared else None,
        "guardrails": list(map(_finding, rollout.findings(stage))),
    }


def _finding(finding: Finding) -> Json:
    def scaled(interval: Interval | None) -> Json | None:
        if interval is None:
            return None
        scale = 100 if finding.unit == "%" else 1000
        high = interval.high * scale if interval.high < math.inf else None
        return {"value": interval.value * scale, "low": interval.low * scale, "high": high}

    return {
        "name": finding.name,
        "unit": "%" if finding.unit == "%" else "ms",
        "control": scaled(finding.control),
        "candidate": scaled(finding.candidate),
        "verdict": finding.verdict,
    }


def _print_stage(stage: Json, control: str, candidate: str) -> None:
    rows = [
        [f"stage: {stage['name']}", control, candidate, ""],
        ["requests", *map(str, stage["requests"].values()), ""],
    ]
    for each in stage["guardrails"]:
        sides = (_interval(each[side], each["unit"]) for side in ("control", "candidate"))
        rows.append([f"{each['name']}, {each['unit']}", *sides, each["verdict"]])
    if stage["agreement"] is not None:
        rows.append(["agreement, GLEU", "", f"{stage['agreement'] * 100:.0f}", ""])
    print_table(rows)


def _interval(interval: Json | None, unit: str) -> str:
    if interval is None:
        return ""
    digits = int(unit == "%")
    value, low, high = ("?" if each is None else f"{each:.{digits}f}" for each in interval.values())
    return f"{value} ({low} to {high})"
