"""What an adapter's tensors do to each of its base's projections."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace.core.adapters.settings import MERGE, LoraSettings
from headrace.core.checkpoint import Architecture
from headrace.core.errors import SetupError
from headrace.core.tensors import Shapes, expected_shapes, plain_name

DOWN, UP, UP_BIAS = "lora_A.weight", "lora_B.weight", "lora_B.bias"
MAGNITUDE, BIAS = "lora_magnitude_vector", "bias"
PREFIX = "base_model.model."

_ROLES = "|".join(map(re.escape, (DOWN, UP, UP_BIAS, MAGNITUDE, BIAS)))
_NAME = re.compile(rf"{re.escape(PREFIX)}(.+?)(?:\.base_layer)?\.({_ROLES})")
_OF_IMAGES = re.compile(r"\.(vision_tower|multi_modal_projector)\.")


@dataclass(frozen=True, slots=True)
class Update:
    """The projection gains `scale * (UP @ DOWN @ x + UP_BIAS)`, and BIAS replaces its own.

    With DoRA, each row of the summed weight is then scaled to the length in MAGNITUDE.
    """

    tensors: dict[str, str] = field(default_factory=dict)
    """The name of each in the adapter's file, by its role."""
    rank: int = 0
    scale: float = 0.0


def read_updates(
    folder: Path, held: Mapping[str, Sequence[int]], base: Architecture
) -> dict[str, Update]:
    """By each projection's plain name. `held` has the shapes of the adapter's tensors."""
    settings, shapes = LoraSettings.read(folder), expected_shapes(base)
    by_module = _by_module(held, adaptable := projections(base))
    # A multimodal base's layers lie deeper, and the settings' patterns are matched there.
    layers = next((each.partition("layers.")[0] for each in by_module), "model.")
    updates = {}
    for plain in adaptable:
        module = layers + plain.removeprefix("model.")
        found = by_module.get(module, {})
        wanted = _wanted_shapes(settings, module, shapes[f"{plain}.weight"])
        if BIAS in found:
            wanted[BIAS] = shapes.get(f"{plain}.bias", ())
        _check_shapes(module, wanted, {role: tuple(held[name]) for role, name in found.items()})
        if DOWN in wanted:
            updates[plain] = Update(found, settings.rank_of(module), settings.scale_of(module))
        elif BIAS in wanted:  # as in PEFT, other tensors of a module that is no target are unused
            updates[plain] = Update({BIAS: found[BIAS]})
    if not updates:
        raise SetupError("its target_modules name none of the model's projections")
    return updates


def projections(base: Architecture) -> list[str]:
    """Those that an adapter may change: all in the layers, but for a mixture's experts."""
    mixtures = {base.mlp_block(each) for each in range(base.layers) if base.has_experts(each)}
    blocks = {block: names for block, names in base.blocks.items() if block not in mixtures}
    return [f"{block}.{name}" for block, names in blocks.items() for name in names]


def _by_module(held: Mapping[str, object], adaptable: list[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    known = set(adaptable)
    for name in held:
        if _OF_IMAGES.search(name):  # which are never served
            continue
        parts = _NAME.fullmatch(name)
        if parts is None or plain_name(parts[1]) not in known:
            raise SetupError(
                f"it has the tensor {name.removeprefix(PREFIX)}, and may change only this model's "
                "attention and dense MLP projections, not embeddings, the head, norms or experts; "
                f"check that it was trained on this model, or {MERGE}"
            )
        found.setdefault(parts[1], {})[parts[2]] = name
    return found


def _wanted_shapes(settings: LoraSettings, module: str, weight: Sequence[int]) -> Shapes:
    if not settings.targets(module):
        return {}
    (outputs, inputs), rank = weight, settings.rank_of(module)
    wanted: Shapes = {DOWN: (rank, inputs), UP: (outputs, rank)}
    if settings.lora_bias:
        wanted[UP_BIAS] = (outputs,)
    if settings.use_dora:
        wanted[MAGNITUDE] = (outputs,)
    return wanted


def _check_shapes(module: str, wanted: Shapes, found: Shapes) -> None:
    for role, shape in wanted.items():
        if role not in found:
            raise SetupError(
                f"it lacks the tensor {module}.{role}, which its settings ask for; check that it "
                "was trained on this model, and was saved whole"
            )
        if found[role] != shape:
            raise SetupError(
                f"its {module}.{role} has the shape {list(found[role])}, and this model and its "
                f"settings ask for {list(shape) or 'none'}; it was trained on another base"
            )
    if DOWN in wanted and (spare := found.keys() - wanted.keys()):
        raise SetupError(f"it has the tensor {module}.{min(spare)}, which its settings give no use")
