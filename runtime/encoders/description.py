"""What an encoder's folder says about it, read as sentence-transformers reads it.

A setting that would change a vector or a score is either in the description, or refused by name.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError

from headrace.core.checkpoint import read_settings
from headrace.core.config.models import CrossEncoder, Encoder, OnnxModel
from headrace.core.errors import SetupError
from headrace.core.names import ADAPTER_SETTINGS
from headrace.core.text.tokenizer_settings import TokenizerSettings
from headrace.runtime.settings import Settings

Json = dict[str, Any]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TOKENIZER_OVERRIDES = ("add_bos_token", "add_eos_token", "do_lower_case", "truncation_side")
"""The keys of tokenizer_config.json that the Transformer module's settings may replace."""

_POOLING_FLAGS = (
    *("cls_token", "max_tokens", "mean_tokens"),
    *("mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
)
"""Older folders have a flag for each Pooling, in the same order."""
_CONFIGURED_POOLINGS: dict[str, Pooling] = {
    "first": "cls",
    "last": "lasttoken",
    "max": "max",
    "mean": "mean",
}
_LAYERS = ("Dense", "Dropout", "LayerNorm", "Normalize")
_OTHER_HEADS = ("ForCTC", "ForMultipleChoice", "ForQuestionAnswering", "ForTokenClassification")
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_COUNT_POSITIONS_FROM_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")
_LOADING_OPTIONS = ("attn_implementation", "dtype", "torch_dtype", "trust_remote_code")
_TOKENIZER_OPTIONS = (*TOKENIZER_OVERRIDES, "model_max_length", "padding_side", "trust_remote_code")
_KNOWN_KEYS = {
    "config_args": _LOADING_OPTIONS,
    "config_kwargs": _LOADING_OPTIONS,
    "model_args": _LOADING_OPTIONS,
    "model_kwargs": _LOADING_OPTIONS,
    "processor_kwargs": _TOKENIZER_OPTIONS,
    "tokenizer_args": _TOKENIZER_OPTIONS,
    "processing_kwargs": (),
    "modality_config": ("text",),
}
"""Of the tables in the Transformer module's settings."""
_USUAL_POSITIONS = 512


class _File(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Module(_File):
    type: str
    path: str

    @property
    def kind(self) -> str:
        """Its class. Each release of sentence-transformers has had them in other packages."""
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type


class _Transformer(_File):
    model_config = ConfigDict(extra="allow")

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = (
        "feature-extraction"
    )
    module_output_name: Literal["token_embeddings", "scores"] | None = None
    unpad_inputs: bool | None = None


class _Pooling(_File):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: bool = True


class _Model(_File):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


@dataclass(frozen=True, slots=True)
class Description:
    folder: Path
    source: str
    """Its name in messages."""
    config: Json
    """config.json"""
    tokenizer: TokenizerSettings
    max_tokens: int
    lower_case: bool
    has_modules: bool
    is_cross_encoder: bool
    gives_logits: bool
    """Its transformer ends in a classification head, and so nothing is pooled."""
    poolings: tuple[Pooling, ...]
    pools_prompt: bool
    layers: tuple[Module, ...]
    """What follows the pooling."""
    prompts: Mapping[str, str]
    default_prompt: str
    dimensions: int | None
    activation: str
    """The torch class that a cross-encoder's logit goes through."""

    @property
    def architecture(self) -> str:
        return _architecture(self.config)

    @property
    def pad_id(self) -> int:
        return self.config.get("pad_token_id") or 0

    @property
    def _is_chat(self) -> bool:
        """With no modules.json, sentence-transformers uses any chat template that it finds."""
        named = self.tokenizer.stated.get("chat_template")
        return not self.has_modules and bool(named or any(self.folder.glob("chat_template.*")))

    def poolings_for(self, settings: Encoder) -> tuple[Pooling, ...]:
        if settings.pooling:
            return (_CONFIGURED_POOLINGS[settings.pooling],)
        return self.poolings or ("mean",)

    def require_kind(self, settings: OnnxModel) -> None:
        if isinstance(settings, CrossEncoder):
            self._require_cross_encoder()
        else:
            assert isinstance(settings, Encoder)
            self._require_embedder(settings)

    def _require_embedder(self, settings: Encoder) -> None:
        what = f"{self.source} is a {self.architecture}"
        if self.is_cross_encoder:
            raise SetupError(
                f"{what}, which gives scores and no embedding; a cross-encoder goes under "
                "`rerankers`"
            )
        if self.has_modules:
            return
        if self.architecture.endswith(_OTHER_HEADS):
            raise SetupError(f"{what}, which gives no embedding; name a sentence encoder")
        if self.architecture.endswith(_GENERATORS) and not settings.pooling:
            raise SetupError(
                f"{what}, which writes text, and its files name no pooling; put it under "
                "`models`, or if it was trained to embed, set `pooling` (usually `last`)"
            )
        if self._is_chat and not settings.pooling:
            raise SetupError(
                f"{self.source} frames its texts with a chat_template, which is not supported; "
                "to embed them as they are, set `pooling`"
            )

    def _require_cross_encoder(self) -> None:
        what = f"{self.source} is a {self.architecture}"
        if self.architecture.endswith(_GENERATORS) and not self.is_cross_encoder:
            raise SetupError(
                f"{what}, and a reranker must be a cross-encoder; serve one that is built on an "
                "LLM with vLLM, as an `openai` pool"
            )
        if not self.is_cross_encoder:
            raise SetupError(
                f"{what}, which has no head to score a query and a document with; a reranker "
                "must be a cross-encoder, and a sentence encoder goes under `embedders`"
            )
        labels = self.config.get("num_labels") or len(self.config.get("id2label") or "01")
        if self.gives_logits and labels != 1:
            raise SetupError(f"{what} of {labels} labels, and a reranker must give one score")
        if self._is_chat:
            raise SetupError(
                f"{self.source} frames its texts with a chat_template, which is not supported; "
                "serve it with vLLM, as an `openai` pool"
            )


def describe(folder: Path, source: str) -> Description:
    if (folder / ADAPTER_SETTINGS).exists():
        raise SetupError(f"{source} holds {ADAPTER_SETTINGS}; merge the adapter into its weights")
    config = read_settings(folder / "config.json")
    if not (folder / MODULES).exists():
        return _plain(folder, source, config, _read_tokenizer(folder, source, {}))
    model = _read(_Model, folder / MODEL_SETTINGS)
    transformer, overrides = _read_transformer(folder)
    tokenizer = _read_tokenizer(folder, source, overrides)
    gives_logits = transformer.transformer_task == "sequence-classification"
    pooling, layers = _read_modules(folder, has_pooling=not gives_logits)
    prompts = {name: text or "" for name, text in model.prompts.items()}
    if (default := model.default_prompt_name) and default not in prompts:
        raise SetupError(f"{folder / MODEL_SETTINGS}: default_prompt_name is none of its prompts")
    stated_tokens = overrides.get("model_max_length") or transformer.max_seq_length
    return Description(
        folder=folder,
        source=source,
        config=config,
        tokenizer=tokenizer,
        max_tokens=_max_tokens(config, tokenizer.stated, stated_tokens),
        lower_case=transformer.do_lower_case,
        has_modules=True,
        is_cross_encoder=gives_logits or model.model_type == "CrossEncoder",
        gives_logits=gives_logits,
        poolings=_poolings(pooling) if pooling else (),
        pools_prompt=not pooling or pooling.include_prompt,
        layers=layers,
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        dimensions=model.truncate_dim,
        activation=model.activation_fn or _activation(config),
    )


def describe_transformer(folder: Path, source: str) -> Description:
    """The transformer alone, with tokenizer.json as it is. Older classifier heads fit only this."""
    stated = read_settings(folder / "tokenizer_config.json")
    kept = {"model_max_length": stated.get("model_max_length"), "truncation_side": "right"}
    tokenizer = TokenizerSettings(kept, named={}, unnamed=[], added={}, frame=None)
    return _plain(folder, source, read_settings(folder / "config.json"), tokenizer)


def _plain(folder: Path, source: str, config: Json, tokenizer: TokenizerSettings) -> Description:
    has_head = _architecture(config).endswith("ForSequenceClassification")
    return Description(
        folder=folder,
        source=source,
        config=config,
        tokenizer=tokenizer,
        max_tokens=_max_tokens(config, tokenizer.stated, None),
        lower_case=False,
        has_modules=False,
        is_cross_encoder=has_head,
        gives_logits=has_head,
        poolings=(),
        pools_prompt=True,
        layers=(),
        prompts={},
        default_prompt="",
        dimensions=None,
        activation=_activation(config),
    )


def _read_tokenizer(folder: Path, source: str, overrides: Json) -> TokenizerSettings:
    settings = TokenizerSettings.read(folder, overrides)
    if settings.stated.get("split_special_tokens"):
        raise SetupError(f"{source} has split_special_tokens, which is not supported")
    return settings


def _read_transformer(folder: Path) -> tuple[_Transformer, Json]:
    """Its settings, and those of the tokenizer that it replaces."""
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    transformer = _read(_Transformer, path)
    tables = {name: table for name, table in (transformer.model_extra or {}).items() if table}
    _refuse_others(path, tables, _KNOWN_KEYS)
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise SetupError(f"{path}: {name} must be a JSON object")
        _refuse_others(path, table, _KNOWN_KEYS[name], f"{name}.")
    if text := tables.get("modality_config", {}).get("text"):
        outputs = ("last_hidden_state", "logits")
        if text not in ({"method": "forward", "method_output_name": each} for each in outputs):
            raise SetupError(f"{path}: this modality_config.text is not supported")
    return transformer, tables.get("tokenizer_args") or tables.get("processor_kwargs") or {}


def _read_modules(folder: Path, *, has_pooling: bool) -> tuple[_Pooling | None, tuple[Module, ...]]:
    path = folder / MODULES
    try:
        modules = TypeAdapter(list[Module]).validate_python(json.loads(path.read_bytes()))
    except ValidationError:
        raise SetupError(f"{path} must list modules, each with a type and a path") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    start = ["Transformer", "Pooling"] if has_pooling else ["Transformer"]
    for index, module in enumerate(modules):
        if module.kind not in (start[index : index + 1] or _LAYERS):
            raise SetupError(
                f"{path}: the module {module.type} is not supported there; a model is "
                f"{', '.join(start)}, and then any of {', '.join(_LAYERS)}"
            )
        if not re.fullmatch(r"[1-9][0-9]*_\w+" if index else "", module.path):
            raise SetupError(
                f"{path}: the path {module.path!r} is not supported; save the model again with "
                "sentence-transformers"
            )
    if len(modules) < len(start):
        raise SetupError(f"{path} has no {start[len(modules)]} module")
    if not has_pooling:
        return None, tuple(modules[1:])
    settings = folder / modules[1].path / "config.json"
    if not settings.exists():
        raise SetupError(f"{settings} is missing, and {MODULES} names its folder")
    pooling = _read(_Pooling, settings)
    sizes = ("embedding_dimension", "word_embedding_dimension")
    flags = (f"pooling_mode_{each}" for each in _POOLING_FLAGS)
    _refuse_others(settings, pooling.model_extra or {}, (*sizes, *flags))
    return pooling, tuple(modules[2:])


def _poolings(settings: _Pooling) -> tuple[Pooling, ...]:
    if mode := settings.pooling_mode:
        return (mode,) if isinstance(mode, str) else tuple(mode)
    flags = settings.model_extra or {}
    pairs = zip(_POOLING_FLAGS, get_args(Pooling), strict=True)
    return tuple(mode for flag, mode in pairs if flags.get(f"pooling_mode_{flag}")) or ("mean",)


def _max_tokens(config: Json, tokenizer_config: Json, stated: int | None) -> int:
    """A model that learned its positions has none beyond them, whatever else is stated."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or -1
    of_tokenizer = tokenizer_config.get("model_max_length") or 1 << 30
    if positions < 0:
        return stated or (of_tokenizer if of_tokenizer < 1 << 30 else _USUAL_POSITIONS)
    if config.get("model_type") in _COUNT_POSITIONS_FROM_PADDING:
        positions -= config.get("pad_token_id", 1) + 1
    if stated and any(key.startswith("rotary") or "rope" in key.split("_") for key in config):
        return stated
    return int(min(stated or of_tokenizer, positions))


def _activation(config: Json) -> str:
    named = (config.get("sentence_transformers") or {}).get("activation_fn")
    return named or config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid"


def _architecture(config: Json) -> str:
    return str((config.get("architectures") or ["model with no named architecture"])[0])


def _read(kind: type[Settings], path: Path) -> Settings:
    try:
        return kind.model_validate(read_settings(path))
    except ValidationError as error:
        problem = error.errors()[0]
        what = f"{problem['loc'][0]} is {problem['input']!r}"
        raise SetupError(f"{path}: {what}, which is not supported: {problem['msg']}") from None


def _refuse_others(path: Path, given: Json, known: Collection[str], prefix: str = "") -> None:
    if others := given.keys() - set(known):
        raise SetupError(f"{path}: {prefix}{min(others)} is not supported")
