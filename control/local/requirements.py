"""What serving models on this machine needs, checked before any work starts."""

import importlib.metadata
import importlib.util
import platform
import sys
import sysconfig
from pathlib import Path

from headrace.core.errors import SetupError

IMAGE_TRITON = Path("/opt/tritonserver/bin/tritonserver")

_MODULES = ("torch", "safetensors", "onnxruntime", "sklearn", "psutil")


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SetupError(
            f"this needs the [{extra}] extra ({missing[0]} is missing); "
            f"run `pip install '.[{extra}]'` in Headrace's source folder"
        )


def check_local_serving() -> None:
    if IMAGE_TRITON.exists():
        require_extra("tensorrt", *_MODULES)
        return
    if sys.platform != "linux" or sys.version_info[:2] not in ((3, 11), (3, 12)):
        raise SetupError(
            f"serving models here needs Linux and Python 3.11 or 3.12, not {platform.system()} and "
            f"{platform.python_version()}; `headrace serve --triton HOST:PORT` needs neither"
        )
    require_extra("local", "pytriton", *_MODULES)
    if not (version := importlib.metadata.version("numpy")).startswith("1."):
        raise SetupError(
            f"Triton corrupts tensors under numpy {version}; run pip install 'numpy<2'"
        )
    library = f"libpython{sysconfig.get_python_version()}.so.1.0"
    if not any((folder / library).exists() for folder in python_library_folders()):
        raise SetupError(
            f"Triton needs {library}, which this Python lacks; install it (on Debian, the package "
            f"libpython{sysconfig.get_python_version()}) or use a Python built with --enable-shared"
        )


def python_library_folders() -> list[Path]:
    """Debian's LIBDIR may leave out the architecture, and a relocated Python's is out of date."""
    folder = Path(sysconfig.get_config_var("LIBDIR"))
    return [
        folder,
        folder / (sysconfig.get_config_var("MULTIARCH") or ""),
        Path(sys.base_prefix, "lib"),
    ]
