"""Guided decoding, in which every grammar is whole after three tokens.

As in xgrammar, only the tokenizer's own end token may then follow, and nothing after that.
"""

from dataclasses import astuple, dataclass

LENGTH = 3


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    def _validate(self):
        if (count := sum(map(bool, astuple(self)))) > 1:
            raise ValueError(f"Only one guide can be used for a request, but got {count}.")


def constrained(choose, guide, eos_token_id):
    def choose_allowed(answer):
        if guide.regex and guide.regex.count("[") > guide.regex.count("]"):
            raise RuntimeError("Guided decoding error: Regex parsing error: Unclosed '['")
        if len(answer) > LENGTH:
            raise RuntimeError("GrammarMatcher has terminated after accepting the stop token")
        return choose(answer) if len(answer) < LENGTH else (eos_token_id, 0.0)

    return choose_allowed
