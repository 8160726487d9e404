"""Reading the words of a replica's error, and choosing which of them may be repeated."""

import re

_MAX_CHARS = 500
_QUOTED_CHARS = 24
_QUOTED_CHARS_IN_LOGS = 12  # the client wrote the request, and whoever reads the log did not
_COMPARED_BYTES = 256 << 10  # at each end of a large request

_OVERLONG = re.compile(
    r"context[ _](length|size|window|holds)|maximum model length|(prompt|input)\w* is too long"
    r"|exceeds (the )?max(imum)? (allowed )?(input|sequence) len|should not exceed max_(seq|num)_",
    re.IGNORECASE,
)
_PLACES = re.compile(
    r"\w+://\S+|(?<![\w/.])\.?(/[\w.@+-]+){2,}(:\d+)?|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?\b"
)
_LITERAL = re.compile(r"""'[^']*'|"[^"]*\"""")
_NAME = re.compile(r"[\w.'\"-]*", re.ASCII)


def says_overlong(message: str) -> bool:
    return bool(_OVERLONG.search(message))


def for_client(message: str, sent: bytes) -> str | None:
    """Its first line, less paths and addresses. None if that quotes the request."""
    line = _first_line(message)
    return None if not line or _quotes(line, sent, _QUOTED_CHARS) else _PLACES.sub("[hidden]", line)


def for_log(message: str, sent: bytes) -> str:
    line = _LITERAL.sub("'...'", _first_line(message))
    is_quoting = _quotes(line, sent, _QUOTED_CHARS_IN_LOGS)
    return "an error that quotes the request" if is_quoting else line


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:_MAX_CHARS]


def _quotes(line: str, sent: bytes, chars: int) -> bool:
    """A name that both hold, such as a model's or a tensor's, is no quotation."""
    if len(sent) > 2 * _COMPARED_BYTES:
        sent = sent[:_COMPARED_BYTES] + sent[-_COMPARED_BYTES:]
    spans = (line[at : at + chars] for at in range(0, len(line) - chars + 1, 2))
    return any(span.encode(errors="replace") in sent for span in spans if not _NAME.fullmatch(span))
