"""`headrace eval`"""

import json
from functools import partial
from pathlib import Path

from rich import box
from rich.table import Table

from headrace.builders.quality.evaluation import Evaluation
from headrace.builders.quality.grammar import GrammarSet, grammar_intent
from headrace.builders.quality.report import GateReport, judge
from headrace.builders.quality.scores import OWN_TEXTS
from headrace.control.config_file import load_config
from headrace.control.local.requirements import require_extra
from headrace.control.terminal import console, notes, print_json
from headrace.core.config.engines import Gate
from headrace.core.config.models import Checkpoint
from headrace.core.errors import ConfigError
from headrace.core.files import replace_file
from headrace.core.hub import fetch_llm, fetch_text_files
from headrace.core.text.codec import TextCodec

_tell = partial(notes.print, style="dim")


def evaluate(
    checkpoint: str,
    baseline: str | None,
    texts: str | None,
    grammar: str | None,
    config_path: Path | None,
    intent: str | None,
    served: str | None,
    model: str | None,
    save: Path | None,
    report: Path | None,
    *,
    search: bool,
    gated: bool,
    as_json: bool,
    **limits: float | None,
) -> bool:
    """Say whether the gate was passed."""
    if bool(served) != bool(model) or (served and (save or search)):
        raise ConfigError("--served goes with --model, and with neither --save nor --search")
    if search and (not baseline or Path(baseline).is_file()):
        raise ConfigError("--search needs the original model as --baseline")
    if intent and not grammar:
        raise ConfigError("--intent gives the prompt for --grammar; add that too")
    if not served or (baseline and not Path(baseline).is_file()):
        require_extra("build", "torch", "safetensors")
    gate = Gate().model_copy(update={key: x for key, x in limits.items() if x is not None})
    source = Checkpoint(source=checkpoint)
    evaluation = Evaluation(
        TextCodec(fetch_text_files(source)),
        Path(texts) if texts else OWN_TEXTS,
        _grammar_set(Path(grammar), config_path, intent) if grammar else None,
        _tell,
    )
    reference = evaluation.baseline(baseline) if baseline else None
    if search and baseline and reference:
        from headrace.builders.quality.search import blocks_to_keep

        folders = fetch_llm(source), fetch_llm(Checkpoint(source=baseline))
        on_grammar = evaluation.grammar_measures if grammar else None
        _show_kept(blocks_to_keep(*folders, reference, gate, _tell, on_grammar), as_json=as_json)
        return True
    if served and model:
        measures = evaluation.served_measures(served, model, reference)
    else:
        scores = evaluation.score(fetch_llm(source), checkpoint, reference)
        measures = evaluation.measures(scores, reference)
        if save:
            scores.save(save)

    verdict = judge(measures, gate) if gated else GateReport(measures, {}, [])
    if report:
        replace_file(report, json.dumps(verdict.as_json(), indent=2))
    if as_json:
        print_json(verdict.as_json())
    else:
        _show(verdict)
    return verdict.passed


def _grammar_set(path: Path, config_path: Path | None, intent: str | None) -> GrammarSet:
    config = load_config(config_path)
    grammar = GrammarSet.read(path, config.intents[grammar_intent(config, intent)])
    _tell(grammar.summary)
    return grammar


def _show_kept(blocks: list[str], *, as_json: bool) -> None:
    if as_json:
        print_json({"keep": blocks})
    elif blocks:
        notes.print("Add these to engine.quantization.keep, or give each to `quantize --keep`:")
        print(f"keep: [{', '.join(blocks)}]")
    else:
        notes.print("It passes as it is.")


def _show(report: GateReport) -> None:
    limits = {key[4:]: f"{key[:3]} {limit:g}" for key, limit in report.limits.items()}
    table = Table("measure", "value", "95% interval", "limit", box=box.SIMPLE_HEAD)
    for name, each in report.measures.items():
        table.add_row(
            name, f"{each.value:.4g}", f"{each.low:.4g} to {each.high:.4g}", limits.get(name)
        )
    console.print(table)
    against = (
        "against the baseline" if report.has_baseline else "on absolute floors, with no baseline"
    )
    if report.failures:
        console.print(f"Failed the gate {against}: {'; '.join(report.failures)}.", style="bold red")
    elif report.limits:
        console.print(f"Passed the gate {against}.", style="bold green")
