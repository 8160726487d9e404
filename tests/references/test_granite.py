"""A real mixture of experts against transformers, in float32. It takes about 9 GB of memory."""

import torch
import transformers

from headrace.core.config.models import Checkpoint
from headrace.core.hub import fetch_llm
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions
from support.tiny_models import run

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ANSWER_TOKENS = 24
QUESTIONS = [
    "Why is the sky blue?",
    "Write a line of verse about winter in 東京.",
    "Fix the grammar: me and him likes chess very much.",
    "What is 17 times 23? Show your working.",
    "Write a Python function that reverses a string.",
    "Translate into French: the bread is still warm.",
    "Name three moons of Jupiter, as a JSON list.",
    "¿Cuál es la capital de Perú, y por qué es conocida?",
    "Summarize in one sentence: the meeting moved to Friday, since two of us were ill.",
    "Is a tomato a fruit?",
]


def answers_of_transformers(folder, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in prompts:
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": ANSWER_TOKENS, "eos_token_id": None, "do_sample": False}
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        yield tokens[0, len(prompt) :].tolist()


def test_greedy_tokens_equal_transformers():
    folder = fetch_llm(Checkpoint(source=GRANITE))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = ([{"role": "user", "content": each}] for each in QUESTIONS)
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True) for each in chats]
    expected = list(answers_of_transformers(folder, prompts))
    engine = load_engine(folder, EngineOptions(dtype="float32", context_tokens=256))
    assert run(engine, *(TokenRequest(each, ANSWER_TOKENS) for each in prompts)) == expected
