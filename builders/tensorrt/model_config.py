"""The config.pbtxt of a compiled engine, for NVIDIA's `tensorrtllm` backend."""

from headrace.builders.tensorrt.engine import LOOKAHEAD, BuiltEngine
from headrace.builders.tensorrt.tokenizer_info import TOKENIZER_INFO
from headrace.core.config.engines import EngineSettings
from headrace.core.contracts import tokens
from headrace.core.contracts.model_config import ModelConfig, declare
from headrace.core.errors import SetupError

BACKEND = "tensorrtllm"
ENGINE_PARAMETER = "gpt_model_path"
# The backend reads these with no fallback, so they must be there even if empty.
REQUIRED_PARAMETERS = ("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend")

_BATCH_REQUESTS = 64  # that Triton hands over at once; the engine does its own batching


def declare_engine(name: str, settings: EngineSettings) -> ModelConfig:
    config = declare(
        name,
        (spec for spec in tokens.INPUTS.values() if spec.name not in tokens.OWN_INPUTS),
        (spec for spec in tokens.OUTPUTS.values() if spec.name not in tokens.OWN_OUTPUTS),
        max_batch_size=_BATCH_REQUESTS,
        streams=True,
    )
    config.backend = BACKEND
    for tensor in config.input:
        if -1 in tensor.dims or tensor.name.startswith("guided_decoding"):
            tensor.allow_ragged_batch = True
        else:
            tensor.reshape.SetInParent()  # to no dimensions, as the backend expects of a scalar
    config.dynamic_batching.default_queue_policy.max_queue_size = settings.max_queue_size
    return config


def engine_parameters(path: str, engine: BuiltEngine, settings: EngineSettings) -> dict[str, str]:
    if not engine.paged_context:
        raise SetupError(
            "trtllm-build turned paged context attention off, so this engine could neither take "
            "long prompts nor reuse prefixes; its log says why"
        )
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        ENGINE_PARAMETER: path,
        **dict.fromkeys(REQUIRED_PARAMETERS, ""),
        # The default budgets every answer at its longest, and leaves much of the cache idle.
        "batch_scheduler_policy": "max_utilization",
        "enable_chunked_context": "true",
        "enable_kv_cache_reuse": str(settings.prefix_reuse).lower(),
        "exclude_input_in_output": "true",
        "max_beam_width": "1",
        "decoding_mode": "lookahead" if engine.draft_tokens else "top_k_top_p",
        "gpu_device_ids": ",".join(map(str, range(engine.ranks))),
        "executor_worker_path": f"/opt/tritonserver/backends/{BACKEND}/trtllmExecutorWorker",
        "normalize_log_probs": "false",
        "FORCE_CPU_ONLY_INPUT_TENSORS": "no",
    }
    if settings.kv_cache_tokens:
        parameters["max_tokens_in_paged_kv_cache"] = str(settings.kv_cache_tokens)
    if engine.windows:
        whole = engine.context_tokens
        sizes = (min(each or whole, whole) for each in engine.windows)
        parameters["max_attention_window_size"] = ",".join(map(str, sizes))
    if engine.draft_tokens:
        parameters |= {f"lookahead_{key}": str(value) for key, value in LOOKAHEAD.items()}
    elif settings.guided_decoding:
        # A request that is paused for lack of cache would begin its grammar again in mid-answer.
        parameters["batch_scheduler_policy"] = "guaranteed_no_evict"
        parameters["guided_decoding_backend"] = "xgrammar"
        parameters["xgrammar_tokenizer_info_path"] = f"{path}/{TOKENIZER_INFO}"
    return parameters
