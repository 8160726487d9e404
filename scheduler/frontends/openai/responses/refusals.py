"""A response is served as a chat. Its refusals must still name the fields that the client sent."""

import re

from headrace.core.errors import RequestError

_OWN_NAMES = {
    "response_format.json_schema": "text.format",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_completion_tokens": "max_output_tokens",
    "max_tokens": "max_output_tokens",
    "tool_choice.allowed_tools": "tool_choice",
    ".function.name": ".name",
    ".function.parameters": ".parameters",
}
# A quoted name that does not open the message is the client's own, such as a function's.
_IN_A_MESSAGE = re.compile(rf"(?:(?<=^')|(?<!'))\b(?:{'|'.join(map(re.escape, _OWN_NAMES))})\b")


def in_own_terms(error: RequestError) -> RequestError:
    renamed = RequestError(error.code, _renamed(str(error)))
    renamed.reason, renamed.param = error.reason, error.param and _renamed(error.param)
    if renamed.param and renamed.param.startswith("messages"):  # its indexes are not the input's
        renamed.param = "input"
    return renamed


def _renamed(text: str) -> str:
    return _IN_A_MESSAGE.sub(lambda match: _OWN_NAMES[match[0]], text)
