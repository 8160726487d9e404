"""`headrace export`"""

from pathlib import Path

from headrace.control.local.requirements import require_extra
from headrace.control.terminal import notes
from headrace.core.config.models import Checkpoint
from headrace.core.files import require_new
from headrace.core.hub import fetch_encoder_weights


def export(source: str, out: Path, revision: str | None) -> None:
    require_extra("local", "onnx", "onnxruntime", "torch", "transformers")
    require_new(out)
    from headrace.runtime.encoders.export import export

    folder = fetch_encoder_weights(Checkpoint(source=source, revision=revision))
    with notes.status(f"exporting {source}"):
        difference = export(folder, source, out)
    notes.print(f"Wrote {out}. It differs from its source by at most {difference:.1g}.")
