"""What a replica can offer, and so what a request can need.

A request goes only to a replica whose offers include all of its needs. Nothing relaxes that.
"""

Needs = frozenset[str]

NOTHING: Needs = frozenset()
TEXT: Needs = frozenset({"text"})
"""It answers a text request, be it in token ids or as an OpenAI server."""
TENSORS: Needs = frozenset({"tensors"})
"""It speaks Triton's protocol."""
TOKEN_IDS: Needs = frozenset({"token ids"})
OPENAI: Needs = frozenset({"openai"})
INSIDE: Needs = frozenset({"inside"})
"""Text that is sent to it stays in the operator's hands."""

OF_OPENAI_SERVER = OPENAI | TEXT
OF_TOKEN_MODEL = TENSORS | TOKEN_IDS | TEXT
OF_POOLS = OF_OPENAI_SERVER | OF_TOKEN_MODEL | INSIDE
"""Those that a pool's config decides. Of the others, only its replicas can tell."""


def version(number: str) -> Needs:
    return frozenset({f"version {number}"})
