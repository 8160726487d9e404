"""Our adapter over a stand-in for TensorRT-LLM's `LLM`, which counts up from the prompt."""

import time

import pytest

from headrace.core.errors import InvalidRequest
from headrace.core.requests import Sampling, TokenRequest
from headrace.runtime.llm_api import LlmApiEngine
from headrace.runtime.settings import LlmApiSettings
from support.stand_ins import FOLDER
from support.tiny_models import run, write_tiny_llm


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    settings = LlmApiSettings(
        source="-",
        context_tokens=200,
        max_batch_tokens=32,
        tensor_parallel=1,
        pipeline_parallel=1,
        speculation=True,
    )
    engine = LlmApiEngine(write_tiny_llm(tmp_path), settings)
    yield engine
    engine.close()


def test_answers_end_as_the_token_contract_says(engine):
    assert run(
        engine,
        TokenRequest([20] * 50, max_tokens=3, sampling=Sampling(temperature=0.5)),
        TokenRequest([30], max_tokens=9, end_id=34),
        TokenRequest([40], max_tokens=99, stop_sequences=((42, 43),)),
        TokenRequest([50] * 198, max_tokens=99),
    ) == [[21, 22, 23], [31, 32, 33], [41, 42, 43], [51, 52]]
    assert not engine._llm.args.speculative_config.is_public_pool


def test_cancelling_aborts_and_gauges_follow(engine):
    sequence = engine.add(TokenRequest([20], max_tokens=190))
    while not engine.stats().blocks:
        engine.step()
    assert (engine.stats().running, engine.stats().free_blocks) == (1, 75)
    engine.cancel(sequence)
    assert (engine.stats().running, engine.stats().free_blocks) == (0, 100)
    while not engine._llm.results[0].aborted:
        time.sleep(0.01)


def test_one_requests_failure_is_its_own(engine):
    failing, _ = (engine.add(TokenRequest([start], max_tokens=6)) for start in (10, 20))
    ends = []
    while engine.busy:
        ends += [
            (each.sequence is failing, str(each.error)) for each in engine.step() if each.finished
        ]
    assert sorted(ends) == [(False, "None"), (True, "the engine failed: a worker died")]


def test_ban_that_it_cannot_honour_is_refused(engine):
    with pytest.raises(InvalidRequest, match="single token"):
        engine.add(TokenRequest([20], max_tokens=1, banned_sequences=((1, 2),)))
