"""Refusals that name the field at fault, as the OpenAI API's do."""

from headrace.core.errors import InvalidRequest


def refusal_of(param: str, message: str) -> InvalidRequest:
    refusal = InvalidRequest(message)
    refusal.param = param
    return refusal
