"""The bytes that a vocabulary's spelling of a token stands for."""

import re

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# A byte-level vocabulary spells a byte as its own character if that prints, and gives the others
# the characters from 256 on, in order.
_PRINTING = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTED = dict(enumerate(sorted(set(range(256)).difference(_PRINTING)), start=256))


def of_byte_level(spelling: str) -> bytes:
    return spelling.translate(_UNPRINTED).encode("latin-1", errors="replace")


def of_sentencepiece(spelling: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace(_SPACE, " ").encode()
