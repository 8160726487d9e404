"""The vocabulary as xgrammar needs it, for a compiled engine's guided decoding."""

import json
from pathlib import Path

import tokenizers

from headrace.core.text.codec import TextCodec

TOKENIZER_INFO = "xgrammar_tokenizer_info.json"


def write_tokenizer_info(checkpoint: Path, engine: Path) -> None:
    text = (checkpoint / "tokenizer.json").read_text("utf-8")
    ids = tokenizers.Tokenizer.from_str(text).get_vocab()
    codec = TextCodec(checkpoint)
    # xgrammar never allows an empty token. It would take a special one's spelling for text.
    spellings = [""] * (max(ids.values()) + 1)
    for spelling, token in ids.items():
        if spelling not in codec.tokenizer.special_tokens:
            spellings[token] = spelling
    info = {"encoded_vocab": spellings, "tokenizer_str": text, "stop_token_ids": codec.end_ids}
    (engine / TOKENIZER_INFO).write_text(json.dumps(info), encoding="utf-8")
