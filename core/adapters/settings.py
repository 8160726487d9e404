"""adapter_config.json. Each of its keys is honoured as PEFT does, is harmless, or is refused."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, TypeVar

from headrace.core.checkpoint import read_settings
from headrace.core.errors import SetupError
from headrace.core.names import ADAPTER_SETTINGS

Value = TypeVar("Value")

MERGE = "merge it into a model of its own, with PEFT's merge_and_unload"

# They describe training or the base, or act only together with a key that is refused. The
# biases that `bias` trains are tensors of the adapter, which count whatever it says.
_HARMLESS = frozenset(
    [
        *("auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying"),
        *("eva_config", "fan_in_fan_out", "inference_mode", "loftq_config", "lora_dropout"),
        *("megatron_config", "megatron_core", "peft_version", "qalora_group_size", "revision"),
        "runtime_config",
    ]
)
_CHECKED = frozenset({"init_lora_weights", "peft_type", "task_type"})
# With any other, PEFT changes the base's own weights as it loads the adapter.
_PLAIN_STARTS = (True, False, None, "eva", "gaussian", "orthogonal")


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _one_or_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: all(type(each) is kind for each in _as_list(value))


def _table_of(is_sound: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_sound, value.values()))


_FLAG = (lambda value: isinstance(value, bool), "true or false")
_NAMES = (_one_or_list_of(str), "a text, or a list of texts")
_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "r": (_is_rank, "a whole number above 0"),
    "lora_alpha": (_is_number, "a number"),
    "rank_pattern": (_table_of(_is_rank), "an object of whole numbers above 0"),
    "alpha_pattern": (_table_of(_is_number), "an object of numbers"),
    "layers_to_transform": (_one_or_list_of(int), "a whole number, or a list of them"),
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias"), _FLAG),
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), _NAMES),
}


@dataclass(frozen=True, slots=True)
class LoraSettings:
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        given = read_settings(folder / ADAPTER_SETTINGS)
        _refuse_what_is_not_computed(given)
        stated = {x.name: given[x.name] for x in fields(cls) if given.get(x.name) is not None}
        for key, value in stated.items():
            is_sound, expected = _KINDS[key]
            if not is_sound(value):
                raise SetupError(f"its {key} is {value!r:.60}; it must be {expected}")
        settings = cls(**stated)
        for pattern in settings._patterns:
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise SetupError(f"its pattern {pattern!r:.60} is wrong: {error.msg}") from None
        if isinstance(settings.target_modules, str) and settings.layers_to_transform is not None:
            raise SetupError("its layers_to_transform needs a list in target_modules")
        return settings

    def targets(self, module: str) -> bool:
        """`module` is a projection's whole name in the base model."""
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return False
        wanted = self.target_modules or ["q_proj", "v_proj", "qkv_proj"]  # PEFT's own choice
        if isinstance(wanted, str):
            return wanted.lower() == "all-linear" or _is_among(module, wanted)
        return module in wanted or (_is_among(module, wanted) and self._is_in_layers(module))

    def rank_of(self, module: str) -> int:
        return _for_module(module, self.rank_pattern or {}, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _for_module(module, self.alpha_pattern or {}, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def _patterns(self) -> list[str]:
        whole = [x for x in (self.target_modules, self.exclude_modules) if isinstance(x, str)]
        by_module = [*(self.rank_pattern or {}), *(self.alpha_pattern or {})]
        return [*whole, *by_module, *_as_list(self.layers_pattern)]

    def _is_in_layers(self, module: str) -> bool:
        if not (layers := _as_list(self.layers_to_transform)):
            return True
        parents = [each for each in _as_list(self.layers_pattern) if each] or ["[^.]*"]
        found = (re.match(rf".*\.{parent}\.(\d+)\.", module) for parent in parents)
        return next((int(each[1]) in layers for each in found if each), False)


def _refuse_what_is_not_computed(given: Mapping[str, Any]) -> None:
    if (kind := given.get("peft_type")) != "LORA":
        raise SetupError(f"its peft_type is {kind}, and only LORA is served; {MERGE}")
    if (task := given.get("task_type")) not in (None, "CAUSAL_LM"):
        raise SetupError(f"its task_type is {task}, and an LLM's adapter has CAUSAL_LM")
    if (start := given.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise SetupError(
            f"its init_lora_weights is {start}, which changes the base's weights too; save it "
            f"with path_initial_model_for_weight_conversion, or {MERGE}"
        )
    for key in sorted(given.keys() - _HARMLESS - _CHECKED - _KINDS.keys()):
        if given[key]:
            raise SetupError(f"it sets {key}, which Headrace does not compute; {MERGE}")


def _is_among(module: str, names: list[str] | str) -> bool:
    """One text is a regular expression. A list has whole names, or their last parts."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(module == name or module.endswith(f".{name}") for name in names)


def _for_module(module: str, by_pattern: Mapping[str, Value], default: Value) -> Value:
    matching = (x for x in by_pattern if re.fullmatch(rf"(.*\.)?({x})", module))
    return next((by_pattern[each] for each in matching), default)


def _as_list(given: list[Value] | Value | None) -> list[Value]:
    if given is None:
        return []
    return given if isinstance(given, list) else [given]
