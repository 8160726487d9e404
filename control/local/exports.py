"""Making an encoder ready for replicas that serve it with no build."""

import logging
import subprocess
import sys

from headrace.core.config.models import OnnxModel
from headrace.core.errors import SetupError
from headrace.core.files import locked
from headrace.core.hub import fetch_encoder, fetch_encoder_weights, needs_export
from headrace.runtime.encoders.folders import kept_export

logger = logging.getLogger(__name__)


def fetch_or_export(encoder: OnnxModel) -> None:
    """Another process exports, so that neither the gateway nor a replica keeps torch for it."""
    if not needs_export(encoder):
        fetch_encoder(encoder)
        return
    out = kept_export(source := fetch_encoder_weights(encoder))
    if out.is_dir():
        return
    with locked(out.with_suffix(".lock")):
        if out.is_dir():
            return
        logger.info("exporting %s to ONNX, which is done once", encoder.source)
        command = [
            sys.executable,
            "-m",
            "headrace.control",
            "export",
            str(source),
            "--out",
            str(out),
        ]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        said = result.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        reason = said.replace(str(source), encoder.source) or f"status {result.returncode}"
        problem = f"{encoder.source} has no ONNX file of its weights"
        if (source / encoder.file).exists():
            reason += f". To serve its {encoder.file} as it is, remove its safetensors"
        raise SetupError(f"{problem}, and its export failed: {reason}")
