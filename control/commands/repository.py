"""`headrace repository`"""

from pathlib import Path

from headrace.builders.repository import repository_files, write_repository
from headrace.control.terminal import notes
from headrace.core.config.loading import load_config


def write(config_path: Path | None, out: Path) -> None:
    files = repository_files(load_config(config_path))
    write_repository(files, out)
    models = sorted({path.partition("/")[0] for path in files})
    notes.print(f"Wrote {', '.join(models)} to {out}")
