"""Between text and tokens: tokenizers, chat templates, incremental decoding and stop strings."""
