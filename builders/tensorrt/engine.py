"""Compiling an engine with `trtllm-build`, and reading what it really built."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headrace.builders.tensorrt.families import WINDOWS_KEY
from headrace.core.checkpoint import read_settings
from headrace.core.config.models import Llm
from headrace.core.errors import SetupError

TOKENS_PER_BLOCK = 32
BATCH_TOKENS = 8192

LOOKAHEAD = {"window_size": 4, "ngram_size": 3, "verification_set_size": 4}
DRAFT_TOKENS = (LOOKAHEAD["ngram_size"] - 2) + (LOOKAHEAD["ngram_size"] - 1) * (
    LOOKAHEAD["window_size"] - 1 + LOOKAHEAD["verification_set_size"]
)


def compile_command(llm: Llm, checkpoint: str, out: str, *, fp8_cache: bool) -> list[str]:
    engine = llm.engine
    flags = {
        "checkpoint_dir": checkpoint,
        "output_dir": out,
        "output_timing_cache": f"{out}/timing.cache",
        "max_batch_size": engine.max_batch_size,
        "max_seq_len": llm.context_tokens,
        "max_num_tokens": engine.max_batch_tokens,
        "kv_cache_type": "paged",
        "tokens_per_block": TOKENS_PER_BLOCK,
        "use_paged_context_fmha": "enable",
        "use_fp8_context_fmha": "enable" if fp8_cache else "disable",
        "multiple_profiles": "enable",
    }
    if engine.speculation:
        flags |= {"speculative_decoding_mode": "lookahead_decoding", "max_draft_len": DRAFT_TOKENS}
    given = {name: value for name, value in flags.items() if value is not None}
    return ["trtllm-build", *(f"--{name}={value}" for name, value in given.items())]


@dataclass(frozen=True, slots=True)
class BuiltEngine:
    """The builder changes what it is asked for with only a log line, so this is what counts."""

    version: str
    ranks: int
    context_tokens: int
    max_batch_tokens: int
    paged_context: bool
    draft_tokens: int
    windows: tuple[int | None, ...] = ()
    """Each layer's, if any has one. An engine applies them only if its server is told to."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = read_settings(folder / "config.json")
        try:
            build = settings["build_config"]
            engine = cls(
                version=settings["version"],
                ranks=settings["pretrained_config"]["mapping"]["world_size"],
                context_tokens=build["max_seq_len"],
                max_batch_tokens=build["max_num_tokens"],
                paged_context=build["plugin_config"]["use_paged_context_fmha"],
                draft_tokens=build["max_draft_len"],
                windows=tuple(settings["pretrained_config"].get(WINDOWS_KEY, ())),
            )
        except (KeyError, TypeError):
            raise SetupError(f"{folder} holds no config.json of a TensorRT-LLM engine") from None
        for rank in range(engine.ranks):
            if not (folder / f"rank{rank}.engine").is_file():
                raise SetupError(f"{folder} lacks rank{rank}.engine")
        return engine
