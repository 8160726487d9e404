"""Checking what we hand to TensorRT-LLM against the one that is installed. For `doctor`."""

import re
import subprocess
import sys
from pathlib import Path

from headrace.builders.tensorrt.engine import DRAFT_TOKENS, BuiltEngine, compile_command
from headrace.builders.tensorrt.model_config import declare_engine, engine_parameters
from headrace.core.config.engines import EngineSettings
from headrace.core.config.models import Llm
from headrace.core.errors import SetupError

TEMPLATE = Path("/app/all_models/inflight_batcher_llm/tensorrt_llm/config.pbtxt")

_TIMEOUT_S = 300
_EVERYTHING = EngineSettings(
    runtime="tensorrt-llm", speculation=True, max_batch_tokens=64, kv_cache_tokens=64
)
# In another process, since importing the library takes a GPU and may crash.
_API_CHECK = """
from pathlib import Path
from tensorrt_llm import SamplingParams
from tensorrt_llm.executor.request import LoRARequest
from tensorrt_llm.lora_helper import LoraConfig
from tensorrt_llm.llmapi.llm_args import SamplerType, TorchLlmArgs
from headrace.core.requests import Guide, Sampling, TokenRequest
from headrace.runtime.llm_api.arguments import llm_arguments, sampling_arguments
from headrace.runtime.settings import LlmApiSettings

sampling = Sampling(temperature=1, min_p=0.1, logit_bias=((0, 1.0),))
request = TokenRequest([1], 1, sampling=sampling, guide=Guide("json"), logprobs=0)
SamplingParams(**sampling_arguments(request, vocab_size=2))
SamplerType("TRTLLMSampler")
LoRARequest("-", 1, ".")
LoraConfig(lora_target_modules=["attn_q"], max_lora_rank=8, max_loras=1, max_cpu_loras=1)
settings = LlmApiSettings(
    source="-", context_tokens=64, tensor_parallel=1, pipeline_parallel=1, speculation=True
)
if unknown := llm_arguments(Path(), settings).keys() - TorchLlmArgs.model_fields.keys():
    raise SystemExit(f"LLM takes no {', '.join(sorted(unknown))}")
"""


def check_flags() -> str:
    known = set(re.findall(r"--\w+", _output(["trtllm-build", "--help"])))
    llm = Llm(source="-", context_tokens=64, engine=_EVERYTHING)
    flags = {each.partition("=")[0] for each in compile_command(llm, "", "", fp8_cache=True)[1:]}
    if unknown := flags - known:
        raise SetupError(f"trtllm-build has no {', '.join(sorted(unknown))}")
    return f"takes all {len(flags)} of our flags"


def check_template(template: Path) -> str:
    """A template does not parse until its placeholders are filled, so it is searched instead."""
    text = template.read_text(encoding="utf-8")
    theirs = dict(re.findall(r'name:\s*"(\w+)"\s*data_type:\s*(\S+)', text))
    config = declare_engine("-", _EVERYTHING)
    engine = BuiltEngine("-", 1, 64, 64, paged_context=True, draft_tokens=DRAFT_TOKENS)
    parameters = engine_parameters("-", engine, _EVERYTHING).keys()
    wrong = sorted(parameters - set(re.findall(r'key:\s*"(\w+)"', text)))
    for tensor in (*config.input, *config.output):
        found = theirs.get(tensor.name, "absent")
        if not found.startswith("$") and f"data_type: {found}\n" not in str(tensor):
            wrong.append(f"{tensor.name} ({found})")
    if wrong:
        raise SetupError(f"{template} disagrees with us about {', '.join(wrong)}")
    return f"has our {len(config.input) + len(config.output)} tensors and our parameters"


def check_api() -> str:
    _output([sys.executable, "-c", _API_CHECK])
    return "imports, and takes all of our arguments"


def _output(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"cannot run {command[0]}: {error}") from None
    if result.returncode:
        raise SetupError(result.stderr.strip().rpartition("\n")[2] or "it failed, and said nothing")
    return result.stdout
