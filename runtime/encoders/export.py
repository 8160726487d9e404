"""Exporting an encoder's transformer to ONNX. An export that differs from its source is refused."""

import inspect
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from headrace.core.config.models import ONNX_FILE
from headrace.core.contracts.encoders import Options
from headrace.core.errors import HeadraceError, SetupError
from headrace.core.files import new_folder
from headrace.core.hub import ENCODER_SETTINGS, files_in
from headrace.runtime.encoders.description import TOKENIZER_OVERRIDES, Description, describe
from headrace.runtime.encoders.graph import Graph
from headrace.runtime.encoders.tokenizing import RowTokenizer

_OPSET = 17
_TOLERANCE = 1e-3  # of the largest value. Rounding alone gives about a millionth.
_CHECKED_TOKENS = 640
_QUERY = "Where does the RIVER turn?"
# Other lengths and counts than the traced ones, of which some are padded and one is cut.
_TEXTS = (
    "a",
    "the mill stands by the river",
    "The Mill stands by the old river bank",
    " Café  Zürich,\n水車 No. 12 ",
    "Water runs down the race, and turns the wheel. " * 100,
)


def export(source: Path, name: str, out: Path) -> float:
    """Writes a folder that serves by itself. Gives its largest difference from the source."""
    model = describe(source, name)
    transformers.logging.set_verbosity_error()
    with new_folder(out) as draft, torch.no_grad():
        for path in files_in(source, ENCODER_SETTINGS):
            (target := draft / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        try:
            tokenizer = _load_tokenizer(model)
            if not (definition := draft / "tokenizer.json").exists():
                tokenizer.backend_tokenizer.save(str(definition))
            network = _Network(_load(model), tokenizer, model)
            _write(network, draft / ONNX_FILE)
            return _compare(network, tokenizer, describe(draft, name))
        except HeadraceError:
            raise
        except Exception as error:  # neither transformers nor torch raises anything narrower
            reason = str(error).strip().partition("\n")[0]
            raise SetupError(f"cannot export {name}: {type(error).__name__}: {reason}") from None


class _Network(torch.nn.Module):
    """A transformer with positional inputs and one output, as a graph has them."""

    def __init__(self, transformer: Any, tokenizer: Any, model: Description) -> None:
        super().__init__()
        self.transformer = transformer
        self.input_names = ["input_ids", "attention_mask"]
        taken = inspect.signature(transformer.forward).parameters
        if "token_type_ids" in taken and "token_type_ids" in tokenizer.model_input_names:
            self.input_names.append("token_type_ids")
        self.output_name = "logits" if model.gives_logits else "last_hidden_state"
        # A decoder's head reads the last token that is not padding, and with none takes no batch.
        if transformer.config.pad_token_id is None:
            transformer.config.pad_token_id = model.pad_id
        transformer.config.use_cache = False

    def forward(self, *inputs: torch.Tensor) -> Any:
        named = dict(zip(self.input_names, inputs, strict=True))
        return self.transformer(**named, return_dict=True)[self.output_name]


def _load_tokenizer(model: Description) -> Any:
    given = {key: model.tokenizer.stated.get(key) for key in TOKENIZER_OVERRIDES}
    overrides = {key: value for key, value in given.items() if value is not None}
    return transformers.AutoTokenizer.from_pretrained(
        model.folder, trust_remote_code=False, **overrides
    )


def _load(model: Description) -> Any:
    if model.config.get("auto_map"):
        raise SetupError(
            f"{model.source} names code of its own in auto_map, which is never run; export it "
            f"yourself, as {ONNX_FILE}"
        )
    loader = transformers.AutoModel
    if model.gives_logits:
        loader = transformers.AutoModelForSequenceClassification
    elif model.config.get("model_type") in ("mt5", "t5", "umt5"):
        loader = transformers.AutoModelForTextEncoding
    transformer, found = loader.from_pretrained(
        model.folder,
        attn_implementation="eager",
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
    )
    missing = [key for key in found["missing_keys"] if model.gives_logits or "pooler" not in key]
    if missing:  # transformers would fill it with random numbers
        raise SetupError(f"{model.source} lacks the tensor {min(missing)}; save it again, whole")
    return transformer.eval()


def _write(network: _Network, path: Path) -> None:
    path.parent.mkdir()
    ids = torch.full((2, 6), 5)
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    inputs = (ids, mask, torch.zeros_like(ids))[: len(network.input_names)]
    axes = {name: {0: "texts", 1: "tokens"} for name in (*network.input_names, network.output_name)}
    if network.output_name == "logits":
        axes["logits"] = {0: "texts"}
    with _traceable_masks(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            inputs,
            str(path),
            input_names=network.input_names,
            output_names=[network.output_name],
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    if parts := [each for each in path.parent.iterdir() if each != path]:  # one for each tensor
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}_data")
        for each in parts:
            each.unlink()


@contextmanager
def _traceable_masks() -> Iterator[None]:
    """transformers makes a decoder's mask with vmap, which torch cannot trace."""
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = _mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def _mask(
    cache_position: torch.Tensor,
    mask_function: Callable[..., torch.Tensor],
    attention_mask: torch.Tensor,
    dtype: torch.dtype,
    **_: Any,
) -> torch.Tensor:
    zero = cache_position.new_zeros(())
    allowed = mask_function(zero, zero, cache_position[:, None], cache_position[None, :])
    seen = allowed[None, None] & attention_mask[:, None, None, :].bool()
    return torch.where(seen, 0.0, torch.finfo(dtype).min)


def _compare(network: _Network, tokenizer: Any, exported: Description) -> float:
    """The source reads each text alone with transformers' tokenizer, and the export all at once."""
    length = min(exported.max_tokens, _CHECKED_TOKENS)
    ours, options = RowTokenizer(exported), Options(truncate_prompt_tokens=length)
    prompt, query = exported.default_prompt, _QUERY
    texts: tuple[str, ...] = _TEXTS
    inputs: list[tuple[str, str | None]]
    if exported.lower_case:
        prompt, query, texts = prompt.lower(), query.lower(), tuple(map(str.lower, texts))
    if exported.is_cross_encoder:
        rows = ours.of_pairs(_QUERY, _TEXTS, options)
        inputs = [(prompt + query, each) for each in texts]
    else:
        rows = ours.of_texts(_TEXTS, options)
        inputs = [(prompt + each, None) for each in texts]
    worst = 0.0
    for index, found in Graph(exported, ONNX_FILE).run(rows):
        theirs = tokenizer(*inputs[index], truncation=True, max_length=length, return_tensors="pt")
        if theirs["input_ids"][0].tolist() != rows[index].ids:
            raise SetupError(
                f"{exported.source}: transformers does not read text as its tokenizer.json says; "
                "load its tokenizer, and save it again with save_pretrained"
            )
        expected = network(*(theirs[name] for name in network.input_names))[0].numpy()
        difference = float(np.abs(found - expected).max() / max(1, np.abs(expected).max()))
        if not difference <= _TOLERANCE:  # NaN fails too
            raise SetupError(
                f"the export of {exported.source} differs from its source by {difference:.2g}, "
                f"and {_TOLERANCE} is allowed; export it yourself, as {ONNX_FILE}"
            )
        worst = max(worst, difference)
    return worst
