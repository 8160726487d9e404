"""The command and environment that start the Triton server inside nvidia-pytriton's wheel."""

import importlib.metadata
import os
import shutil
import sysconfig
from pathlib import Path

import huggingface_hub

from headrace.control.local.requirements import python_library_folders
from headrace.control.local.warden import shared_memory_prefix

LOOPBACK = "127.0.0.1"
REPOSITORY_NAME = "repository"


def _installed(path: str) -> Path:
    return Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file(path)))


def triton_command(scratch: Path, ports: dict[str, int]) -> list[str]:
    """`ports` has one for each of grpc, http and metrics. This fills `scratch`.

    The command runs in `scratch`, and names its folders from there: Triton starts each stub
    through a shell and quotes nothing, so a space in a path would break it.
    """
    triton = _installed("pytriton/tritonserver")
    backends = scratch / "backends"
    shutil.copytree(triton / "backends/python", backends / "python")
    stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    command = [
        str(triton / "bin/tritonserver"),
        f"--model-repository=./{REPOSITORY_NAME}",
        f"--backend-directory=./{backends.name}",
        f"--backend-config=python,shm-region-prefix-name={shared_memory_prefix(scratch)}",
        "--disable-auto-complete-config",
    ]
    for service, port in ports.items():
        command += [f"--{service}-address={LOOPBACK}", f"--{service}-port={port}"]
    return command


def triton_environment() -> dict[str, str]:
    def before(variable: str, *folders: Path | str) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    libraries = [_installed("nvidia_pytriton.libs"), *python_library_folders()]
    return {
        **os.environ,
        # A stub finds this environment's packages by finding its python3 first.
        "PATH": before("PATH", sysconfig.get_path("scripts")),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", *libraries),
        "LC_ALL": "C.UTF-8",  # otherwise a stub can open only ASCII paths
        "HF_HUB_CACHE": str(Path(huggingface_hub.constants.HF_HUB_CACHE).absolute()),
        "HF_HUB_OFFLINE": "1",  # the files are here already; a restart must not need the Hub
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
