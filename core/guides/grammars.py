"""From a guide to a grammar for llguidance, which refuses what it would not enforce."""

import functools
import re

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from headrace.core.errors import InvalidRequest
from headrace.core.guides.schemas import load_json, schema_rule
from headrace.core.guides.structural_tags import SpecialTokens, structural_tag_grammar
from headrace.core.guides.xgrammar import gaps_in
from headrace.core.requests import Guide

LIMITS = LLParserLimits(max_lexer_states=50_000, max_grammar_size=100_000)
"""A state takes up to 2 kB. The limits on the work for each token are llguidance's own."""

# It is read in Python, and llguidance compiles each rule inside the one that names it.
_MAX_EBNF_CHARS = 16 << 10
_MAX_EBNF_RULES = 256
_REASON_END_CHARS = 150
_OUR_LINES = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<state>.*", re.DOTALL)
_NO_SPECIAL_TOKENS = SpecialTokens({})


@functools.lru_cache(128)
def check_guide(guide: Guide) -> None:
    """Refuse one that no model could be held to. A large one takes many milliseconds."""
    grammar = grammar_of(guide, _NO_SPECIAL_TOKENS)
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if problems:
        raise cannot_enforce(guide, problems[0])
    gaps_in(guide)  # so that it is cached by the time that routing asks, on the gateway's loop


def grammar_of(guide: Guide, specials: SpecialTokens) -> str:
    try:
        lark = _lark_of(guide, specials)
        # llguidance tokenizes the text that a grammar forces, which would make a spelling a token.
        if specials.is_spelled_in(lark.replace("\\", "")):
            lark += '\n%llguidance {"no_forcing": true}'
        return LLMatcher.grammar_from_lark(lark)
    except RecursionError:
        raise cannot_enforce(guide, "it is nested too deeply") from None
    except UnicodeError:
        raise cannot_enforce(guide, "it is not valid Unicode") from None


def cannot_enforce(guide: Guide, reason: str) -> InvalidRequest:
    # llguidance goes on to quote the answer, and the grammar that we wrote from the guide.
    reason = " ".join(_OUR_LINES.sub("", reason).split())
    reason = reason.replace("NoExtensionBias", "it allows no token here, and no end")
    if len(reason) > 2 * _REASON_END_CHARS:  # it quotes a whole pattern, and then tells the fault
        reason = f"{reason[:_REASON_END_CHARS]} ... {reason[-_REASON_END_CHARS:]}"
    return InvalidRequest(f"the {guide.kind} cannot be enforced: {reason}")


def _lark_of(guide: Guide, specials: SpecialTokens) -> str:
    match guide.kind:
        case "json":
            return f"start: {schema_rule({'type': 'object'})}"
        case "json_schema":
            return f"start: {schema_rule(load_json(guide.kind, guide.text))}"
        case "regex":  # \d and \w are ASCII, as in JSON Schema and xgrammar
            return f"start: /{regex_to_lark(guide.text, 'dw')}/"
        case "structural_tag":
            return structural_tag_grammar(load_json(guide.kind, guide.text), specials)
        case "ebnf_grammar":
            return _lark_of_ebnf(guide)


def _lark_of_ebnf(guide: Guide) -> str:
    if len(guide.text) > _MAX_EBNF_CHARS or guide.text.count("::=") > _MAX_EBNF_RULES:
        limits = f"{_MAX_EBNF_CHARS} characters and {_MAX_EBNF_RULES} rules"
        raise InvalidRequest(f"an ebnf_grammar may have up to {limits}")
    try:
        return gbnf_to_lark(guide.text)
    except Exception as error:  # the library raises nothing narrower
        raise cannot_enforce(guide, str(error)) from None
