import numpy as np
import pytest

from headrace.builders.quality.intervals import bootstrap
from headrace.core.text.scores import as_typed, gleu, gleu_counts, words

SOURCE, REFERENCE = "he go to the big old school", "he goes to the big old school"


def score(answer):
    return gleu(np.array(gleu_counts(answer, REFERENCE, SOURCE), float))


def test_gleu_punishes_an_error_that_was_left_more_than_a_new_one():
    assert score(REFERENCE) == 100
    assert score("he went to the big old school") == pytest.approx(
        100 * (6 / 7 * 4 / 6 * 3 / 5 * 2 / 4) ** 0.25
    )
    assert gleu_counts(SOURCE, REFERENCE, SOURCE) == [7, 7, 5, 7, 2, 6, 1, 5, 0, 4]


def test_short_answer_is_penalized():
    assert score("he goes to the big") == pytest.approx(100 * np.exp(1 - 7 / 5))


def test_typed_and_tokenized_text_have_the_same_words():
    tokenized = "I do n't know ( yet ) , but it 's well-known ."
    assert as_typed(tokenized) == "I don't know (yet), but it's well-known."
    assert words(as_typed(tokenized)) == words(tokenized) == tokenized.split()


def test_paired_interval_sees_a_small_difference_between_noisy_systems():
    noise = np.random.default_rng(0).normal(size=200)
    rows = np.column_stack([noise, noise + 0.01, np.ones(200)])
    alone = bootstrap(rows, lambda total: total[0] / total[2])
    paired = bootstrap(rows, lambda total: (total[1] - total[0]) / total[2])
    assert alone.high - alone.low == pytest.approx(2 * 1.96 / 200**0.5, rel=0.15)
    assert (paired.low, paired.high) == pytest.approx((0.01, 0.01))
