from array import array

import pytest

from headrace.core.requests import TokenRequest
from headrace.runtime.engine.sequence import Chunk, Sequence
from headrace.runtime.engine.speculation import Speculation, look_up


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], (0, ())),
        ([1, 2, 3, 1], (1, (2, 3, 1))),
        ([1, 2, 7, 9, 2, 8, 1, 2], (2, (7, 9, 2, 8, 1, 2))),
        ([5, 6, 5, 7, 5], (1, (7, 5))),
        ([*range(20), 0], (1, tuple(range(1, 9)))),
        (list(array("i", b"\0\1\0\0\0\0\0\2\1\0\0\0")), (0, ())),
    ],
    ids=["new", "once", "longest match", "latest match", "eight at most", "across tokens' bytes"],
)
def test_guess_is_what_followed_the_same_ending(tokens, expected):
    assert look_up(tokens) == expected


def decoding(count):
    tokens = [*range(20), *range(6)]
    return [Chunk(Sequence(TokenRequest(tokens, 99)), 25, 26, 1) for _ in range(count)]


def trained(row_s, is_right):
    speculation = Speculation()
    for step in range(60):
        speculation.saw_step(1 + step % 9, 0.01 + row_s * (1 + step % 9))
        ((chunk, _),) = speculation.drafts(decoding(1))
        speculation.verify(chunk, [6 if is_right(step) else 99])
    return speculation


@pytest.mark.parametrize(
    ("row_s", "sequences", "is_right", "guesses"),
    [
        (0.001, 1, lambda step: step % 3, True),
        (0.001, 32, lambda step: step % 3, False),
        (0.00001, 32, lambda step: step % 3, True),
        (0.001, 1, lambda step: False, False),
    ],
    ids=["alone", "a full CPU", "a GPU with room", "always wrong"],
)
def test_it_guesses_only_where_that_pays(row_s, sequences, is_right, guesses):
    drafts = trained(row_s, is_right).drafts(decoding(sequences))
    assert {bool(draft) for _, draft in drafts} == {guesses}
