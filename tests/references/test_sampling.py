"""Guided decoding and log probabilities with the real 135M model."""

import json

import jsonschema
import pytest
import torch
import transformers

from headrace.core.config.models import Checkpoint
from headrace.core.hub import fetch_llm
from headrace.core.requests import Guide, Sampling, TokenRequest
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions
from support.models import SMALL
from support.schemas import SCHEMAS
from support.tiny_models import run

MAX_TOKENS = 64


@pytest.fixture(scope="module")
def folder():
    return fetch_llm(Checkpoint(source=SMALL))


@pytest.fixture(scope="module")
def engine(folder):
    return load_engine(folder, EngineOptions(dtype="float32", overlap=True))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_of_200_sampled_answers_all_that_end_by_themselves_are_valid(engine, tokenizer):
    question = [{"role": "user", "content": "Tell me about Lisbon, in JSON."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
    schemas = [SCHEMAS[seed % len(SCHEMAS)] for seed in range(200)]
    requests = [
        TokenRequest(
            prompt,
            MAX_TOKENS,
            sampling=Sampling(temperature=1, seed=seed),
            end_id=tokenizer.eos_token_id,
            guide=Guide("json_schema", json.dumps(schema)),
        )
        for seed, schema in enumerate(schemas)
    ]
    pairs = zip(schemas, run(engine, *requests), strict=True)
    ended = [(schema, answer) for schema, answer in pairs if len(answer) < MAX_TOKENS]
    for schema, answer in ended:
        jsonschema.validate(json.loads(tokenizer.decode(answer)), schema)
    print(f"{len(ended)} of {len(requests)} ended by themselves")
    assert len(ended) > 150


def test_log_probabilities_equal_transformers(folder, engine, tokenizer):
    prompt = tokenizer.encode("A headrace carries water from the weir to the wheel. " * 30)
    sequence = engine.add(TokenRequest(prompt, 8, logprobs=0, prompt_logprobs=0))
    run(engine)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([sequence.tokens])).logits[0, :-1].log_softmax(-1)
    ours = [*sequence.prompt_logprobs.values, *(each.value for each in sequence.logprobs)]
    assert ours == pytest.approx(rows[range(len(rows)), sequence.tokens[1:]].tolist(), abs=2e-4)
