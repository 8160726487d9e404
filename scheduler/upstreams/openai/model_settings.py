"""A model's own settings, for an OpenAI-compatible server that shares it with pools on Triton.

Servers differ in their defaults, and know nothing of our config. So both are spelled out.
"""

from headrace.core.config.texts import TextSettings
from headrace.core.requests import TextRequest
from headrace.core.text.codec import TextCodec
from headrace.core.text.completion import Completion
from headrace.scheduler.upstreams.openai.replies import Json


def with_chat_settings(
    body: Json,
    settings: TextSettings,
    codec: TextCodec | None,
    *,
    reasons: bool | None = None,
    is_engine: bool,
) -> Json:
    """The client's own word comes first, then the intent's (`reasons`), then the model's."""
    given = body.get("chat_template_kwargs") or {}
    if "messages" not in body or not isinstance(given, dict):
        return body
    if effort := body.get("reasoning_effort"):
        reasons = effort != "none"
    if not is_engine:
        reasons = settings.reasoning if reasons is None else reasons
        if reasons is not None and not effort:
            body = body | {"reasoning_effort": "medium" if reasons else "none"}
        variables = settings.template_variables
    else:
        switch = (codec and codec.chat and codec.chat.reasoning.switch) or "enable_thinking"
        variables = {} if settings.reasoning is None else {switch: settings.reasoning}
        variables |= settings.template_variables
        variables |= {} if reasons is None else {switch: reasons}
    return body | {"chat_template_kwargs": variables | given} if variables else body


def with_generation(
    body: Json, request: TextRequest, completion: Completion, software: str
) -> Json:
    """With what an engine on Triton would be asked. `software` takes the fields of vLLM."""
    asked, sampling = completion.whole_request, completion.whole_request.sampling
    settings: Json = {"temperature": 0, "repetition_penalty": sampling.repetition_penalty}
    if not sampling.greedy:
        any_token = 0 if software == "tensorrt_llm" else -1
        settings |= {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or any_token,
            "min_p": sampling.min_p,
        }
    has_own_limit = request.max_tokens is not None and "max_tokens" not in request.unset
    if not has_own_limit and completion.codec.generation.max_tokens:
        settings["max_tokens"] = asked.max_tokens
    if asked.min_tokens:
        settings["min_tokens"] = asked.min_tokens
    if completion.stop_words:
        settings["stop"] = list(completion.stop_words)
    return body | settings
