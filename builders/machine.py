"""What this machine has, found without importing any of it."""

import importlib.metadata
import os
import subprocess


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        return [gpu for gpu in chosen.replace(" ", "").split(",") if gpu not in ("", "-1")]
    return _query_gpus("uuid")


def compute_capability() -> str | None:
    """Such as "9.0" for an H100. An engine runs only on the kind of GPU that built it."""
    return next(iter(_query_gpus("compute_cap")), None)


def _query_gpus(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()
