import os
from multiprocessing import Pipe

import pytest

from headrace.core.errors import SetupError
from headrace.core.requests import TokenRequest
from headrace.runtime.engine.grouping import Grouping
from headrace.runtime.engine.interface import extend
from headrace.runtime.engine.loading import load_engine
from headrace.runtime.engine.options import EngineOptions
from headrace.runtime.engine.process import EngineProcess
from headrace.runtime.engine.sequence import Sequence
from support.tiny_models import run, write_tiny_model


def test_engine_in_its_own_process_gives_the_same_answers_and_frees_what_is_cancelled(tmp_path):
    write_tiny_model(tmp_path)
    requests = [TokenRequest([index + 1] * 20, 30, stream=index % 2 == 1) for index in range(6)]
    engine = EngineProcess(tmp_path, EngineOptions(), group_s=0.025)
    answers = {engine.add(each): [] for each in requests}
    engine.cancel(engine.add(TokenRequest([1], 200, stream=True)))
    while engine.busy:
        for each in engine.step():
            answers[each.sequence] += each.tokens
    assert list(answers.values()) == run(load_engine(tmp_path, EngineOptions()), *requests)
    assert engine.stats().free_blocks == engine.stats().blocks
    engine.close()
    with pytest.raises(ProcessLookupError):
        os.kill(engine._process.pid, 0)


def test_a_reader_that_fell_behind_catches_up_in_one_step(tmp_path):
    write_tiny_model(tmp_path)
    engine = EngineProcess(tmp_path, EngineOptions(), group_s=0)
    engine.add(TokenRequest([1], 10, stream=True))
    made = []
    while not (made and any(finished for _, _, finished, *_ in made[-1].answers)):
        made.append(engine._link.recv())
    link, (engine._link, sender) = engine._link, Pipe()
    for news in made:
        sender.send(news)
    assert [len(each.tokens) for each in engine.step()] == [1] * 10
    engine._link = link
    engine.close()


def test_a_failure_to_load_comes_back_with_its_reason(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors"):
        EngineProcess(tmp_path, EngineOptions(), group_s=0)


@pytest.mark.parametrize(
    ("streams", "stream", "sizes"),
    [(1, True, [1] * 12), (500, True, [1, 5, 5, 1]), (500, False, [12])],
    ids=["quiet", "busy", "whole answers"],
)
def test_tokens_are_grouped_only_under_load_and_within_the_objective(streams, stream, sizes):
    grouping = Grouping(longest_s=0.024)
    sequences = [Sequence(TokenRequest([0], 12, stream=stream)) for _ in range(streams)]
    sent = []
    for step in range(12):
        due = grouping.due([extend(each, [step]) for each in sequences], now_s=1 + step * 0.005)
        sent += [each.tokens for each in due if each.sequence is sequences[0]]
    assert list(map(len, sent)) == sizes
    assert [token for group in sent for token in group] == list(range(12))
