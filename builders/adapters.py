"""Whether a model's adapters fit it and its runtime, found before anything is built or started."""

from pathlib import Path

from headrace.builders.weight_files import tensors_in
from headrace.core.adapters.held import HeldAdapter
from headrace.core.adapters.settings import MERGE
from headrace.core.adapters.updates import DOWN, UP, Update, read_updates
from headrace.core.checkpoint import Architecture, read_settings
from headrace.core.config.engines import EngineSettings
from headrace.core.config.models import Llm
from headrace.core.errors import ConfigError, SetupError
from headrace.core.families import LLAMA
from headrace.core.hub import OutOfReach, fetch_text_files
from headrace.core.names import ADAPTER_WEIGHTS
from headrace.core.text.codec import TextCodec
from headrace.core.text.tokenizer_settings import TokenizerSettings


def checked_adapters(llm: Llm) -> dict[str, HeldAdapter]:
    """`llm` is the model as one pool serves it."""
    if not llm.adapters:
        return {}
    if llm.engine.runtime == "tensorrt-llm":
        raise ConfigError(
            "a compiled engine takes no adapters; set engine.runtime to tensorrt-llm-api or torch, "
            "or merge each adapter into a model of its own, with PEFT's merge_and_unload"
        )
    folder = fetch_text_files(llm)
    if (base := Architecture.find(folder, llm.source)) is None:
        raise ConfigError(
            "adapters are served only on the families that the built-in engine knows; merge each "
            "into a model of its own, with PEFT's merge_and_unload"
        )
    found = {}
    for name, adapter in llm.adapters.items():
        try:
            own = (held := HeldAdapter.find(adapter)).open()
            updates = read_updates(own, tensors_in(own / ADAPTER_WEIGHTS), base)
            _check_template(own, folder)
            _check_tokens(own, folder)
            if llm.engine.runtime == "tensorrt-llm-api":
                _check_for_llm_api(updates, base, llm.engine)
        except OutOfReach:
            raise
        except SetupError as error:
            raise SetupError(f"the adapter {name}: {error}") from None
        found[name] = held
    return found


def _check_for_llm_api(
    updates: dict[str, Update], base: Architecture, engine: EngineSettings
) -> None:
    way_out = f"set engine.runtime to torch, or {MERGE}"
    for module, update in updates.items():
        if more := update.tensors.keys() - {DOWN, UP}:
            raise SetupError(
                f"it has {module}.{min(more)}, and TensorRT-LLM's LLM class computes neither "
                f"DoRA nor biases; {way_out}"
            )
    if base.family is not LLAMA:  # its Qwen3, for one, leaves an adapter out in silence
        raise SetupError(f"tensorrt-llm-api takes adapters only for Llama models; {way_out}")
    if engine.speculation:
        raise SetupError("tensorrt-llm-api takes no adapters with engine.speculation; remove that")


def _check_template(adapter: Path, base: Path) -> None:
    """Training often saves the base's tokenizer beside an adapter, and may change its template."""
    own, inherited = _template(adapter), _template(base)
    if own and inherited and own != inherited:
        raise SetupError(
            "it was saved with another chat template than its model's, which its requests would "
            "get; give the model that template, or serve a copy of the adapter without it"
        )


def _check_tokens(adapter: Path, base: Path) -> None:
    """Training may also add tokens, or choose another end token. Padding changes no answer."""
    own, inherited = TokenizerSettings.read(adapter), TokenizerSettings.read(base)
    added = own.added.keys() - inherited.added.keys() - {own.named.get("pad_token")}
    end = own.named.get("eos_token")
    if not added and end in (None, inherited.named.get("eos_token")):
        return
    codec = TextCodec(base)  # which is slow to load, and knows what the other files add
    way_out = "give the model that tokenizer, or serve a copy of the adapter without it"
    if unknown := [each for each in added if codec.tokenizer.token_id(each) is None]:
        raise SetupError(
            f"it was saved with a tokenizer that has the token {min(unknown)!r}, which its model's "
            f"lacks; {way_out}"
        )
    if end and codec.tokenizer.token_id(end) not in codec.end_ids:
        raise SetupError(
            f"it was saved with a tokenizer whose end token is {end!r}, at which its model's "
            f"answers do not end; {way_out}"
        )


def _template(folder: Path) -> object:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8", errors="replace").strip()
    stated = read_settings(folder / "tokenizer_config.json").get("chat_template")
    return stated.strip() if isinstance(stated, str) else stated
