"""What a checkpoint says of its tokenizer outside tokenizer.json, read as transformers 4 does."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from headrace.core.checkpoint import read_settings
from headrace.core.decoder_settings import text_settings
from headrace.core.errors import SetupError

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")

# These classes discard the file's post-processor, and follow add_bos_token and add_eos_token.
_LLAMA = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
_FRAMING_CLASSES: dict[str, dict[str, Any]] = {
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA,
    "GemmaTokenizer": {"add_bos_token": True, "bos_token": "<bos>", "eos_token": "<eos>"},
    "CohereTokenizer": {"add_bos_token": True, "bos_token": "<BOS_TOKEN>"},
    "GPTNeoXTokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
}


@dataclass(frozen=True, slots=True)
class TokenizerSettings:
    stated: dict[str, Any]
    """tokenizer_config.json, with special_tokens_map.json."""
    named: dict[str, str]
    """Such as bos_token."""
    unnamed: list[str]
    """The other special tokens that it lists."""
    added: dict[str, dict[str, bool]]
    """The flags of each added token, by its text, in the order of their ids."""
    frame: tuple[list[str], list[str]] | None
    """The tokens before and after a plain prompt. None leaves them to tokenizer.json."""
    specials: dict[str, dict[str, bool]] = field(default_factory=dict)
    """The flags of each special token, in the order in which those that are new get their ids."""
    model_tokens: int | None = None
    """How many tokens the model has rows for, if config.json says."""

    @classmethod
    def read(cls, folder: Path, overrides: dict[str, Any] | None = None) -> Self:
        """`overrides` replace keys of tokenizer_config.json."""
        try:
            return cls._read(folder, overrides or {})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SetupError(
                f"the tokenizer's settings in {folder} have a wrong shape: {error!r}"
            ) from None

    @classmethod
    def _read(cls, folder: Path, overrides: dict[str, Any]) -> Self:
        config = read_settings(folder / "tokenizer_config.json") | overrides
        older = read_settings(folder / "special_tokens_map.json")
        defaults = _FRAMING_CLASSES.get((config.get("tokenizer_class") or "").removesuffix("Fast"))
        is_current = "added_tokens_decoder" in config
        stated = (defaults or {}) | (older | config if is_current else config | older)

        extra = stated.get("extra_special_tokens") or {}
        by_name = {name: each for name, each in stated.items() if name.endswith("_token")}
        by_name |= extra if isinstance(extra, dict) else {}
        named = {
            name: _text(each) for name, each in by_name.items() if isinstance(each, str | dict)
        }
        listed = [
            *(stated.get("additional_special_tokens") or ()),
            *(extra if isinstance(extra, list) else ()),
        ]
        frame = _side("bos", stated, named), _side("eos", stated, named)
        added = _current_added(config) if is_current else _older_added(folder)
        in_order = [
            *(stated.get(f"{role}_token") for role in _ROLES),
            *listed,
            *(extra.values() if isinstance(extra, dict) else ()),
        ]
        return cls(
            stated,
            named,
            list(map(_text, listed)),
            added,
            frame if defaults else None,
            {_text(each): _flags(each) for each in in_order if each},
            text_settings(read_settings(folder / "config.json")).get("vocab_size"),
        )


def _text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _flags(token: str | dict[str, Any]) -> dict[str, bool]:
    if isinstance(token, str):
        return {}
    return {flag: bool(token[flag]) for flag in FLAGS if flag in token}


def _side(side: str, stated: dict[str, Any], named: dict[str, str]) -> list[str]:
    token = named.get(f"{side}_token")
    return [token] if token and stated.get(f"add_{side}_token") else []


def _current_added(config: dict[str, Any]) -> dict[str, dict[str, bool]]:
    by_id = sorted(config["added_tokens_decoder"].items(), key=lambda each: int(each[0]))
    return {_text(token): _flags(token) for _, token in by_id}


def _older_added(folder: Path) -> dict[str, dict[str, bool]]:
    ids = read_settings(folder / "added_tokens.json")
    return {text: {} for text in sorted(ids, key=ids.__getitem__)}
