"""An environment in which TensorRT-LLM and an H100 seem to be there. See nvidia/."""

import os
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("nvidia")


def with_nvidia(**variables):
    path = os.pathsep.join(
        [str(FOLDER / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    return os.environ | {"PATH": path, "PYTHONPATH": str(FOLDER), **variables}
