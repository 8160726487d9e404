import json

import pytest

from headrace.core.config.schema import Config
from support.served import headrace


def plan(*objectives):
    options = ("--workload=search", "--requests=300", "--peak-rps=500", "--json")
    return json.loads(headrace("plan", "--model=llama-3.1-8b", *options, *objectives).stdout)


def test_tight_objective_needs_tensor_parallelism_and_the_config_is_valid():
    found = plan("--tpot-ms=4")
    best = found["options"][0]
    assert best["tensor_parallel"] > 1 and best["is_estimate"]
    alone = [each for each in found["options"] if each["tensor_parallel"] == 1]
    assert [each["usd_per_million_tokens"] for each in alone] == [None, None]
    assert best["replicas_at_peak"] == pytest.approx(
        500 / best["requests_per_s_per_replica"], abs=1
    )
    (llm,) = Config.model_validate(found["config"]).models.values()
    assert llm.engine.tensor_parallel == best["tensor_parallel"]


def test_impossible_objective_gives_no_config():
    found = plan("--tpot-ms=0.1")
    assert found["config"] is None
    assert {each["usd_per_million_tokens"] for each in found["options"]} == {None}
