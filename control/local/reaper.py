"""Runs one Triton server, and leaves nothing of it behind.

    python reaper.py SCRATCH_FOLDER COMMAND...

No handler runs on SIGKILL, so the supervisor cannot clean up after its own death. This small
process does. It holds a pipe from the supervisor, which closes however the supervisor ends.
It imports only the standard library.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

LOG_NAME = "triton.log"
_GONE_WITHIN_S = 5.0


def shared_memory_prefix(scratch: Path) -> str:
    return f"{scratch.name}_"


def kill_server(group: int) -> None:
    """Kill the server and its stubs. They hold no state, and a polite stop can take 30 s."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def remove_files(scratch: Path) -> None:
    for path in Path("/dev/shm").glob(f"{shared_memory_prefix(scratch)}*"):
        path.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _adopt_orphans() -> None:
    """Stubs outlive a dead server for a moment. As their parent, we can wait for them."""
    import ctypes

    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def _kill_children() -> None:
    """mpirun gives each rank a process group of its own."""
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)


def _reap_all() -> None:
    deadline_s = time.monotonic() + _GONE_WITHIN_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline_s:
            if os.waitpid(-1, os.WNOHANG) == (0, 0):
                _kill_children()
                time.sleep(0.01)


def main(scratch: Path, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    _adopt_orphans()
    log = (scratch / LOG_NAME).open("ab") if (scratch / LOG_NAME).exists() else sys.stderr
    server = subprocess.Popen(
        command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    try:
        print(server.pid, flush=True)
        sys.stdin.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_server(server.pid)
        _reap_all()
        remove_files(scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
