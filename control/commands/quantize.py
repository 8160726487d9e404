"""`headrace quantize` and `headrace convert`"""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import track

from headrace.builders.recipes import planned_format
from headrace.builders.tables import read_texts
from headrace.builders.tensorrt.limits import check_compilable, check_parallelism
from headrace.control.local.requirements import require_extra
from headrace.control.terminal import notes, print_json, quiet_stdout
from headrace.core.checkpoint import Architecture
from headrace.core.config.engines import Quantization
from headrace.core.config.models import Checkpoint
from headrace.core.errors import ConfigError
from headrace.core.files import new_folder, require_new
from headrace.core.hub import fetch_llm, fetch_text_files


def quantize(
    source: str,
    revision: str | None,
    out: Path,
    tensor_parallel: int,
    pipeline_parallel: int,
    *,
    tensorrt_llm: bool,
    as_json: bool,
    **options: Any,
) -> None:
    require_extra("build", "modelopt", "transformers", "accelerate")
    require_new(out)
    recipe = _recipe(**options)
    checkpoint = Checkpoint(source=source, revision=revision)
    original = Architecture.read(fetch_text_files(checkpoint), source)
    if original.fp8:
        raise ConfigError(f"{source} is FP8 already; serve it as it is, or `headrace convert` it")
    planned = planned_format(recipe, original)
    if tensorrt_llm:
        check_parallelism(original, tensor_parallel, pipeline_parallel)
        try:
            check_compilable(replace(original, fp8=planned), pipeline_parallel)
        except ConfigError as error:
            raise ConfigError(
                "without --no-tensorrt-llm, a checkpoint for the runtime tensorrt-llm is written "
                f"too, and {error}"
            ) from None

    folder = fetch_llm(checkpoint)
    logging.disable(logging.WARNING)  # transformers and ModelOpt warn of each other
    with new_folder(out) as draft, quiet_stdout():
        from headrace.builders import quantize as quantizing
        from headrace.builders.tensorrt import checkpoint as converting

        progress = partial(track, description="calibrating", console=notes, transient=True)
        quantizing.quantize(folder, draft, recipe, progress)
        if tensorrt_llm:
            converting.convert(draft, draft / "tensorrt-llm", tensor_parallel, pipeline_parallel)
    if as_json:
        print_json({"out": str(out), **asdict(planned)})
        return
    kept = f", keeping {len(planned.kept)} of {2 * original.layers} blocks" if planned.kept else ""
    notes.print(f"Wrote {out}: FP8 {planned.scaling}{kept}.")
    notes.print(f"Next: headrace eval {out} --baseline {source}", style="dim")


def convert(source: str, out: Path, tensor_parallel: int, pipeline_parallel: int) -> None:
    require_extra("build", "torch", "safetensors")
    from headrace.builders.tensorrt.checkpoint import convert

    with new_folder(out) as draft:
        convert(fetch_llm(Checkpoint(source=source)), draft, tensor_parallel, pipeline_parallel)
    notes.print(f"Wrote {out}.")


def _recipe(
    recipe: Any, calibration: str | None, keep: tuple[str], **switches: bool
) -> Quantization:
    if calibration:
        read_texts(Path(calibration))  # so that a bad file fails before the download
    elif recipe == "per-tensor":
        raise ConfigError("per-tensor needs --calibration FILE, of texts like those you will serve")
    return Quantization(
        recipe=recipe, calibration=calibration, keep=[*filter(None, keep)], **switches
    )
