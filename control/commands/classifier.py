"""`headrace classifier train`"""

from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from headrace.builders.tables import read_texts
from headrace.control.config_file import load_config
from headrace.control.local.requirements import require_extra
from headrace.control.terminal import console, notes, print_json, printable
from headrace.core.files import replace_file


def train(
    table: Path,
    test: Path | None,
    out_of_scope: Path | None,
    out: Path | None,
    config_path: Path | None,
    *,
    as_json: bool,
) -> None:
    require_extra("local", "onnxruntime", "sklearn")
    from headrace.builders import classifier

    examples = classifier.read_examples(table)
    tests = classifier.read_examples(test) if test else None
    strays = read_texts(out_of_scope) if out_of_scope else []
    with notes.status(f"training on {len(examples)} texts"):
        head, found = classifier.train(load_config(config_path).classifier, examples, tests, strays)
    if out:
        replace_file(out, head.model_dump_json())
    if as_json:
        print_json(asdict(found))
        return
    console.print(f"{found.labels} labels, {found.examples} examples")
    console.print(f"Accuracy on {found.tested_on}: {found.accuracy:.1%}", style="bold")
    console.print(f"With the threshold {found.threshold}: {found.accuracy_with_threshold:.1%}")
    if found.out_of_scope_rejected is not None:
        console.print(f"It rejects {found.out_of_scope_rejected:.1%} of unseen out-of-scope texts.")
    confusions = Table("label", "taken for", "times", box=box.SIMPLE_HEAD)
    for each in found.confusions:
        confusions.add_row(printable(each.label), printable(each.predicted), str(each.count))
    if found.confusions:
        console.print(confusions)
    next_step = (
        f"Set classifier.head to {out} in" if out else "Save it with --out FILE, to use it in"
    )
    notes.print(f"{next_step} your config.", style="dim")
