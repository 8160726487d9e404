"""The sampler against the plain arithmetic that it avoids."""

from dataclasses import replace
from random import Random

import pytest
import torch

from headrace.core.requests import Sampling, TokenRequest
from headrace.runtime.engine.sampler import Row, apply_masks, sample
from headrace.runtime.engine.sequence import Sequence

VOCAB_SIZE = 700  # several blocks, and part of one more
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_p": 0.9},
    {"top_p": 0.8},
    {"top_p": 0.5},
    {"top_p": 0.1, "temperature": 3},
    {"top_p": 1e-9},
    {"top_k": 3},
    {"top_k": 40, "top_p": 0.7},
    {"top_k": 300, "temperature": 4},
    {"top_k": 10**9},
    {"min_p": 0.2},
    {"min_p": 0.05, "top_p": 0.8},
    {"min_p": 0.1, "top_k": 9, "top_p": 0.9},
]


def sequence_with(prompt=(0,), **settings):
    sampling = Sampling(**{"temperature": 1} | settings)
    return Sequence(TokenRequest(list(prompt), 9, sampling=sampling))


def chances(logits, sampling):
    weights, order = (logits.double() / sampling.temperature).softmax(0).sort(descending=True)
    weights[weights < sampling.min_p * weights[0]] = 0
    weights[sampling.top_k or len(weights) :] = 0
    weights[weights.cumsum(0) - weights >= sampling.top_p * weights.sum()] = 0
    return torch.zeros_like(weights).scatter(0, order, weights / weights.sum())


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_sorted_distribution_and_never_leave_it(settings):
    logits = 2 * torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    sequence, draws = sequence_with(**settings), 4000
    tokens = sample(logits.repeat(draws, 1), [Row(at, sequence, at) for at in range(draws)])
    expected = chances(logits, sequence.request.sampling)
    assert expected[tokens].all()
    errors = tokens.bincount(minlength=VOCAB_SIZE) / draws - expected
    # Kolmogorov and Smirnov's bound at 0.1%, with the tokens in their own order and by chance.
    for order in (torch.arange(VOCAB_SIZE), logits.argsort()):
        assert errors[order].cumsum(0).abs().max() < 1.95 / draws**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_token_does_not_depend_on_the_batch(dtype):
    others = [{"temperature": 0}, {"repetition_penalty": 1.3}, {"logit_bias": ((5, 4.0),)}]
    sequences = [
        sequence_with(range(50), seed=seed, **each)
        for seed, each in enumerate((SETTINGS + others) * 4)
    ]
    source = torch.Generator().manual_seed(1)
    logits = (2 * torch.randn(len(sequences), VOCAB_SIZE, generator=source)).to(dtype)
    alone = [
        int(sample(logits[at][None].clone(), [Row(0, each, 3)]))
        for at, each in enumerate(sequences)
    ]
    assert sample(logits, [Row(at, each, 3) for at, each in enumerate(sequences)]).tolist() == alone


def test_penalties_and_biases_of_a_batch_equal_those_of_each_row_by_hand():
    source, sequences, expected = Random(0), [], []
    logits = torch.randn(60, 12, generator=torch.Generator().manual_seed(2))
    for row in logits.tolist():
        sampling = Sampling(
            repetition_penalty=source.choice([1, 0.7, 2]),
            presence_penalty=source.choice([0, 0.8]),
            frequency_penalty=source.choice([0, -0.3, 0.4]),
            logit_bias=source.choice([(), ((3, 1.5), (7, -2.0))]),
        )
        prompt, answer = (source.choices(range(12), k=source.randint(1, 8)) for _ in range(2))
        resumed = source.randint(0, len(answer))
        request = TokenRequest(prompt + answer[:resumed], 20, sampling=sampling)
        sequences.append(Sequence(replace(request, answered_tokens=resumed)))
        sequences[-1].tokens += answer[resumed:]
        for token, bias in sampling.logit_bias:
            row[token] += bias
        for token in set(prompt + answer):
            row[token] *= sampling.repetition_penalty ** (-1 if row[token] > 0 else 1)
            row[token] -= sampling.frequency_penalty * answer.count(token)
            row[token] -= sampling.presence_penalty * (token in answer)
        expected.append(row)
    tokens = sample(logits, [Row(at, each, 0) for at, each in enumerate(sequences)])
    torch.testing.assert_close(logits, torch.tensor(expected))
    assert tokens.tolist() == torch.tensor(expected).argmax(1).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e300},
        {"temperature": 1e-300},
        {"repetition_penalty": 1e-300, "temperature": 1e-9},
        {"repetition_penalty": 1e300},
        {"frequency_penalty": -1e300, "top_p": 0.9},
    ],
    ids=str,
)
def test_extreme_settings_never_choose_a_masked_token(settings):
    sequence = sequence_with([0, 1, 2], **settings)
    sequence.tokens += [0, 1]
    logits, rows = torch.tensor([[3.0, 2.0, -1.0, 0.0]]).repeat(50, 1), range(50)
    apply_masks(logits, dict.fromkeys(rows, b"\x06"))
    tokens = sample(logits, [Row(at, sequence, at) for at in rows])
    assert set(tokens.tolist()) <= {1, 2}
