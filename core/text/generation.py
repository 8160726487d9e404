"""What a checkpoint's generation_config.json asks of every answer.

As in vLLM, its sampling settings are defaults, and the request decides whether to sample at all.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from headrace.core.checkpoint import read_settings
from headrace.core.errors import InvalidRequest, SetupError
from headrace.core.requests import Sampling, TextRequest, Tokens

FILE = "generation_config.json"
WAY_OUT = "remove that from the file, or give the model `generation_config: false`"

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FOR_GREEDY = frozenset(["repetition_penalty"])
_TOP_K_OF_ANY_CONFIG = 50  # transformers 4 writes its own default into a nested config

# Those that no runtime has, each with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "token_healing": False,
    "begin_suppress_tokens": [],
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "max_time", "dola_layers"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
    **dict.fromkeys(["force_words_ids", "constraints"]),
}
_NEUTRAL_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}

Ids = Annotated[list[NonNegativeInt], Field(min_length=1)]


class _Stated(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    stop_strings: str | list[str] = []
    bad_words_ids: list[Ids] = []
    suppress_tokens: list[NonNegativeInt] = []
    sequence_bias: list[tuple[Ids, float]] = []
    penalty_alpha: float = 0
    do_sample: bool = False


@dataclass(frozen=True, slots=True)
class Generation:
    sampling: dict[str, Any] = field(default_factory=dict)
    """Fields of `Sampling`."""
    max_tokens: int | None = None
    min_tokens: int = 0
    min_length: int = 0
    """Of the prompt and the answer together."""
    stop_words: tuple[str, ...] = ()
    banned_sequences: tuple[Tokens, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    unsupported: tuple[str, ...] = ()
    unsupported_in_sampling: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path, model: dict[str, Any], end_ids: Tokens) -> Self:
        """`model` is config.json, where transformers looks if there is no such file."""
        path = folder / FILE
        settings = read_settings(path)
        if not path.exists():
            settings = dict(model)
            if settings.get("top_k") == _TOP_K_OF_ANY_CONFIG:
                del settings["top_k"]
        settings = {name: value for name, value in settings.items() if value is not None}
        try:
            stated = _Stated.model_validate(settings)
        except ValidationError as error:
            # It is refused with a request, so that `generation_config: false` is a way out.
            return cls(unsupported=(f"a wrong value for {error.errors()[0]['loc'][0]}",))
        sampling = stated.model_dump(include=set(_SAMPLING), exclude_none=True)
        stops = (
            [stated.stop_strings] if isinstance(stated.stop_strings, str) else stated.stop_strings
        )
        # transformers never bans an end token by bad_words_ids.
        banned = [ids for ids in stated.bad_words_ids if len(ids) > 1 or ids[0] not in end_ids]
        return cls(
            sampling=sampling | ({"top_k": 0} if stated.top_k == -1 else {}),
            max_tokens=stated.max_new_tokens,
            min_tokens=stated.min_new_tokens,
            min_length=0 if stated.min_new_tokens else stated.min_length,
            stop_words=tuple(filter(None, stops)),
            banned_sequences=(*map(tuple, banned), *((each,) for each in stated.suppress_tokens)),
            logit_bias=tuple((ids[0], bias) for ids, bias in stated.sequence_bias),
            unsupported=_in_use(settings, _NEUTRAL) + _unsupported_uses(stated),
            unsupported_in_sampling=_in_use(settings, _NEUTRAL_IN_SAMPLING),
        )

    def require_support(self, source: str) -> None:
        if self.unsupported:
            raise SetupError(f"{source}: {_problem(self.unsupported)}")

    def sampling_for(self, request: TextRequest) -> Sampling:
        sampling = request.sampling
        if not (
            self.sampling or self.logit_bias or self.unsupported or self.unsupported_in_sampling
        ):
            return sampling
        unset = request.unset & _FOR_GREEDY if sampling.greedy else request.unset
        changes = {name: value for name, value in self.sampling.items() if name in unset}
        if self.logit_bias:
            changes["logit_bias"] = tuple(dict(self.logit_bias + sampling.logit_bias).items())
        if changes:
            sampling = replace(sampling, **changes)
        if names := self.unsupported + (() if sampling.greedy else self.unsupported_in_sampling):
            raise InvalidRequest(_problem(names))
        return sampling


def stated_end_ids(folder: Path, model: dict[str, Any]) -> Tokens:
    """Those of config.json count only where generation_config.json has none."""
    stated = read_settings(folder / FILE).get("eos_token_id")
    stated = model.get("eos_token_id") if stated is None else stated
    ids = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(each) is int for each in ids):
        raise SetupError(f"eos_token_id in {folder} must be a token id, or a list of them")
    return tuple(each for each in ids if each >= 0)


def _in_use(settings: dict[str, Any], neutral: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, value in neutral.items() if settings.get(name, value) != value)


def _unsupported_uses(stated: _Stated) -> tuple[str, ...]:
    uses = {
        "penalty_alpha": stated.penalty_alpha and not stated.do_sample and stated.top_k != 1,
        "a sequence_bias of several tokens": any(len(ids) > 1 for ids, _ in stated.sequence_bias),
        "a sequence_bias past 100": any(abs(bias) > 100 for _, bias in stated.sequence_bias),
    }
    return tuple(name for name, is_used in uses.items() if is_used)


def _problem(names: tuple[str, ...]) -> str:
    return f"the model's {FILE} has {', '.join(names)}, which is not supported; {WAY_OUT}"
