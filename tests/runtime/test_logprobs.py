"""Log probabilities against transformers', in float32."""

from dataclasses import replace
from random import Random

import pytest
import torch

from headrace.core.contracts.logprobs import table_of
from headrace.core.requests import Sampling, TokenRequest
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions
from headrace.runtime.engine.speculation import Speculation
from support.tiny_models import VOCAB_SIZE, run, write_tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, write_tiny_model(folder)


def requests():
    source = Random(0)
    start = source.choices(range(VOCAB_SIZE), k=35)
    samplings = [
        Sampling(),
        Sampling(temperature=0.5, top_k=5, seed=1),
        Sampling(repetition_penalty=2, logit_bias=((7, 3.0),)),
    ]
    return [
        TokenRequest(
            (start * 4)[: source.choice([1, 2, 33, 48, 140])],
            max_tokens=source.randint(1, 30),
            sampling=samplings[index % 3],
            logprobs=source.choice([None, 0, 1, 5]),
            prompt_logprobs=source.choice([None, 0, 3]),
        )
        for index in range(24)
    ]


def assert_equal_to(reference, tokens, top, values, top_ids, top_values):
    best = reference.topk(top)
    assert list(values) == pytest.approx(reference[range(len(tokens)), tokens].tolist(), abs=1e-4)
    assert list(top_ids) == best.indices.flatten().tolist()
    assert list(top_values) == pytest.approx(best.values.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlap": True, "max_batch_tokens": 24, "kv_cache_tokens": 208},
        {"speculation": True, "max_batch_tokens": 40},
    ],
    ids=["plain", "chunked and preempted", "speculation"],
)
def test_log_probabilities_are_the_models_own_whatever_is_cached(tiny, monkeypatch, options):
    monkeypatch.setattr(Speculation, "_least_chance", lambda *_: 0)
    folder, model = tiny
    engine = load_engine(folder, EngineOptions(dtype="float32", **options))
    plain = [replace(each, logprobs=None, prompt_logprobs=None) for each in requests()]
    answers = run(engine, *plain)  # and now every prompt is cached
    sequences = [engine.add(each) for each in requests()]
    run(engine)
    assert [each.output for each in sequences] == answers
    for sequence in sequences:
        request, split = sequence.request, len(sequence.request.prompt) - 1
        with torch.no_grad():
            reference = model(torch.tensor([sequence.tokens])).logits[0, :-1].log_softmax(-1)
        if request.logprobs is None:
            assert not sequence.logprobs
        else:
            table = table_of(sequence.logprobs)
            assert_equal_to(reference[split:], sequence.output, request.logprobs, *table)
        if request.prompt_logprobs is None or not split:
            assert sequence.prompt_logprobs is None
        else:
            table = (each.tolist() for each in sequence.prompt_logprobs)
            assert_equal_to(reference[:split], request.prompt[1:], request.prompt_logprobs, *table)


def test_prompt_can_be_scored_with_no_answer(tiny):
    engine = load_engine(tiny[0], EngineOptions(overlap=True))
    sequence = engine.add(TokenRequest([5, 6, 7], max_tokens=0, logprobs=1, prompt_logprobs=0))
    run(engine)
    assert (sequence.output, sequence.logprobs) == ([], [])
    assert len(sequence.prompt_logprobs.values) == 2
