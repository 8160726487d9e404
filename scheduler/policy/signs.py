"""Cheap signs that an answer is a bad one, which need no reference.

One sign proves nothing: a refusal may be right. What tells is that one pool shows it far more often
than another does on the same traffic. The patterns know English; the other signs take any language.
"""

import enum
import re

READ_CHARS = 500
"""Of a long text, only so much is read, besides its length and its last characters."""

_REFUSAL = re.compile(
    r"\W*(?:(?:i'?m|i am) (?:so |very |really )?sorry|sorry|unfortunately|i apologi[sz]e)?\W*"
    r"(?:but )?(?:as an ai|i(?:'m| am)? ?(?:can ?not|can't|won't|will not|unable|not able))",
)
_CHATTER = re.compile(
    r"\W*(?:sure|certainly|of course|okay|here(?:'s| is| are)|(?:the )?correct(?:ed|ion))\b"
)
_ENDS_A_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f][\"'\u201d)\s]*$")
_WORD = re.compile(r"[\u2e80-\u9fff]|\w+")  # Chinese and Japanese have no spaces
_NEGATION = re.compile(r"\b(?:not|never|cannot|no)\b|n't\b|\b(?:do|does|did|ca|wo|is)nt\b")
_NUMBER = re.compile(r"\d+")
_SLACK_CHARS = 15


class Sign(enum.StrEnum):
    REFUSED = "refusals"
    EMPTY = "empty answers"
    AT_LIMIT = "answers that reach their limit"
    # These mean something only where the answer is an edit of the text.
    UNCHANGED = "texts left unchanged"
    BROKEN_OFF = "texts broken off"
    PADDED = "texts with words added"
    REWRITTEN = "texts rewritten"
    ALTERED = "negations or numbers changed"


OF_ANY_TASK = (Sign.REFUSED, Sign.EMPTY, Sign.AT_LIMIT)


def signs_in(asked: str, said: str, finish_reason: str, known_share: float = 1) -> list[Sign]:
    """Of a long stream, `said` is only the first `known_share`."""
    if finish_reason == "tool_calls":  # no prose, and none is missing
        return []
    is_whole = len(asked) < READ_CHARS and len(said) < READ_CHARS
    asked_chars, said_chars = len(asked), len(said) / known_share
    has_lost_its_end = known_share == 1 and _has_an_end(asked) and not _has_an_end(said)
    asked, said = (each[:READ_CHARS].replace("\u2019", "'").strip() for each in (asked, said))
    given, made = asked.casefold(), said.casefold()
    has_declined = _REFUSAL.match(made) and not _REFUSAL.match(given)
    found = {
        Sign.REFUSED: finish_reason == "content_filter" or has_declined,
        Sign.EMPTY: not said and finish_reason == "stop",
        Sign.AT_LIMIT: finish_reason == "length",
    }
    words = _WORD.findall(made)
    known = set(_WORD.findall(given))
    found[Sign.REWRITTEN] = not words or 3 * sum(each in known for each in words) < len(words)
    if asked and said:
        is_far_shorter = said_chars + _SLACK_CHARS < 0.6 * asked_chars
        is_far_longer = said_chars - _SLACK_CHARS > 1.3 * asked_chars
        found |= {
            Sign.UNCHANGED: said == asked,
            Sign.BROKEN_OFF: is_far_shorter or has_lost_its_end,
            Sign.ALTERED: is_whole and _facts(given) != _facts(made),
            Sign.PADDED: is_far_longer or (_CHATTER.match(made) and not _CHATTER.match(given)),
        }
    return [sign for sign, is_there in found.items() if is_there]


def _has_an_end(text: str) -> bool:
    return bool(_ENDS_A_SENTENCE.search(text[-_SLACK_CHARS:]))


def _facts(text: str) -> tuple[int, set[str]]:
    return len(_NEGATION.findall(text)), set(_NUMBER.findall(text))
