"""`headrace build`"""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.builders.build.assemble import Assembly
from headrace.builders.build.plan import BuildPlan, check_machine
from headrace.control.config_file import DEFAULT_CONFIG, load_config
from headrace.control.local.requirements import check_local_serving
from headrace.control.terminal import console, notes, print_json
from headrace.core.errors import ConfigError, suggest


def build(
    config_path: Path | None, pools: tuple[str], *, dry_run: bool, probe: bool, as_json: bool
) -> None:
    config = load_config(config_path)
    for pool in set(pools) - set(config.built_pools):
        raise ConfigError(
            f"there is no pool {pool!r} to build; {suggest(pool, config.built_pools)}"
        )
    if not config.built_pools:
        raise ConfigError("every pool is a `triton` pool; add `build: true` to those that are ours")
    path = config_path or DEFAULT_CONFIG
    plans = [BuildPlan(config, path, pool, dry_run=dry_run) for pool in pools or config.built_pools]
    if dry_run:
        _show(plans, as_json=as_json)
        return
    check_machine(plans)
    if probe:
        check_local_serving()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # which unwinds, and clears drafts
    with plans[0].store.building():
        # Nothing is published until every pool has passed, so that they change together.
        results = [_build(plan, probe=probe) for plan in plans]
        for plan, result in zip(plans, results, strict=True):
            news = (
                "stays at"
                if plan.store.history(plan.pool).current == result["version"]
                else "is now"
            )
            plan.store.publish(plan.pool, result["version"])
            notes.print(f"Pool {plan.pool} {news} version {result['version']}.", style="bold green")
    if as_json:
        print_json({"pools": results})


def _build(plan: BuildPlan, *, probe: bool) -> dict[str, Any]:
    ran = []
    for name, llm in plan.llms.items():
        for step in llm.steps:
            if step.is_done(plan.store.cache):
                notes.print(f"{name}: {step.kind} is cached", style="dim")
                continue
            assert llm.source, "only a dry run lacks one"
            llm.source.download()
            with _progress(f"{name}: {step.kind}"):
                step.run(plan.store.cache)
            ran.append(step.kind)
    assembly = Assembly(plan)
    if not assembly.folder.exists():
        with _progress(f"{plan.pool}: assemble" + " and probe" * probe):
            if probe:
                from headrace.control.local.probe import probe_repository  # needs psutil
            assembly.run(probe_repository if probe else None)
        ran.append("assemble")
    return {
        "pool": plan.pool,
        "version": assembly.version,
        "folder": str(assembly.folder),
        "ran": ran,
    }


@contextmanager
def _progress(task: str) -> Iterator[None]:
    started_s = time.monotonic()
    with notes.status(task):
        yield
    notes.print(f"{task} took {time.monotonic() - started_s:.0f} s")


def _show(plans: list[BuildPlan], *, as_json: bool) -> None:
    described: list[dict[str, Any]] = [
        {
            "pool": plan.pool,
            "models": [*plan.llms, *plan.encoders],
            "unchecked": plan.unchecked,
            "steps": [
                {
                    "model": name,
                    "step": step.kind,
                    "command": str(step),
                    "cached": step.is_done(plan.store.cache),
                }
                for name, llm in plan.llms.items()
                for step in llm.steps
            ],
        }
        for plan in plans
    ]
    if as_json:
        print_json({"pools": described})
        return
    console.print(f"Steps run in {plans[0].store.cache}", style="dim", soft_wrap=True)
    for pool in described:
        console.print(f"\nPool {pool['pool']}", style="bold")
        for step in pool["steps"]:
            console.print(f"  {step['model']}: {step['step']}" + " (cached)" * step["cached"])
            console.print(f"    {step['command']}", style="cyan", soft_wrap=True)
        console.print(f"  assemble, probe and publish: {', '.join(pool['models'])}")
        for reason in pool["unchecked"]:
            console.print(f"  Not checked: {reason}", style="yellow", soft_wrap=True)
