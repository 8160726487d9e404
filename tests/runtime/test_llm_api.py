"""Our adapter over a stand-in for TensorRT-LLM's `LLM`, which counts up from the prompt."""

import json
import math
import shutil
import time
from contextlib import ExitStack, closing

import pytest
import torch

from headrace.core.errors import Code, InvalidRequest
from headrace.core.requests import Guide, Sampling, TokenRequest
from headrace.runtime.llm_api.engine import LlmApiEngine
from headrace.runtime.settings import LlmApiSettings
from support.stand_ins import FOLDER, mark_as_fp8
from support.tiny_adapters import write_adapter
from support.tiny_models import LLAMA_3_ROPE, run, write_tiny_llm

TAG = json.dumps({"type": "structural_tag", "format": {"type": "any_text"}})


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_llm(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def start(tiny, monkeypatch):
    def start(folder=tiny, speculation=False, adapters=None, **limits):
        settings = LlmApiSettings(
            source="-",
            context_tokens=200,
            max_batch_tokens=32,
            tensor_parallel=1,
            pipeline_parallel=1,
            speculation=speculation,
            **limits,
        )
        return engines.enter_context(closing(LlmApiEngine(folder, settings, adapters)))

    monkeypatch.syspath_prepend(FOLDER)
    with ExitStack() as engines:
        yield start


@pytest.fixture
def engine(start):
    return start()


def errors_of(engine):
    ends = {}
    while engine.busy:
        ends |= {each.sequence: str(each.error) for each in engine.step() if each.finished}
    return ends


@pytest.mark.parametrize("speculation", [False, True])
def test_answers_end_as_the_token_contract_says(start, speculation):
    engine = start(speculation=speculation)
    assert run(
        engine,
        TokenRequest([20] * 50, max_tokens=3, sampling=Sampling(temperature=0.1)),
        TokenRequest([30], max_tokens=9, end_id=34),
        TokenRequest([40], max_tokens=99, stop_sequences=((42, 43),)),
        TokenRequest([50] * 198, max_tokens=99),
    ) == [[21, 22, 23], [31, 32, 33], [41, 42, 43], [51, 52]]
    assert not (speculation and engine._llm.args.speculative_config.is_public_pool)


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
    failing, sound = (engine.add(TokenRequest([start], max_tokens=6)) for start in (10, 20))
    assert errors_of(engine) == {failing: "the engine failed: a worker died", sound: "None"}


def test_answer_that_the_library_cuts_short_is_no_success(start):
    engine = start(kv_cache_tokens=32)
    cut, whole = (engine.add(TokenRequest([20] * 28, max_tokens=each)) for each in (5, 4))
    failure = "the engine failed: it cut the answer short (length)"
    assert errors_of(engine) == {cut: failure, whole: "None"}


@pytest.mark.timeout(30)
def test_tokens_flow_while_a_call_for_statistics_waits(engine):
    engine._llm.stepping.clear()
    try:
        engine.add(TokenRequest([20], max_tokens=2))
        engine._llm.asked_for_stats.wait()
        assert run(engine, TokenRequest([30], max_tokens=3)) == [[31, 32, 33]]
    finally:
        engine._llm.stepping.set()


@pytest.mark.parametrize(
    ("settings", "answer"),
    [
        ({}, [250, 251, 252, 250]),
        ({"banned_sequences": ((251,),)}, [250, 261, 262, 263]),
        ({"sampling": Sampling(repetition_penalty=3)}, [250, 261, 262, 263]),
        # These two leave the prompt out, so only the answer's own 250 is penalized.
        ({"sampling": Sampling(presence_penalty=6)}, [250, 251, 252, 260]),
        ({"sampling": Sampling(frequency_penalty=6)}, [250, 251, 252, 260]),
        ({"sampling": Sampling(temperature=0.01, presence_penalty=6)}, [250, 251, 252, 260]),
        ({"sampling": Sampling(logit_bias=((261, 6.0),))}, [250, 261, 262, 263]),
        ({"sampling": Sampling(temperature=100, min_p=0.99)}, [250, 251, 252, 250]),
        ({"end_id": 251, "min_tokens": 2}, [250, 261, 262, 263]),
        ({"stop_sequences": ((251,),), "min_tokens": 4}, [250, 261, 262, 263]),
    ],
    ids=str,
)
def test_setting_means_what_it_does_on_the_built_in_engine(engine, settings, answer):
    assert run(engine, TokenRequest([251, 252], max_tokens=4, **settings)) == [answer]


def test_min_tokens_with_no_end_token_bans_nothing(engine):
    assert run(engine, TokenRequest([297], max_tokens=2, min_tokens=2)) == [[298, 299]]


def test_seed_decides_a_sampled_answer(engine):
    requests = [TokenRequest([20], 16, sampling=Sampling(100, seed=seed)) for seed in (1, 1, 2)]
    first, again, other = run(engine, *requests)
    assert first == again != other


@pytest.mark.parametrize(
    ("speculation", "settings", "name"),
    [
        (False, {"banned_sequences": ((1, 2),)}, "bad_words of several tokens"),
        (False, {"sampling": Sampling(1, top_k=2000)}, "top_k"),
        (False, {"logprobs": 2}, "top_logprobs"),
        (False, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (False, {"logprobs": 0, "sampling": Sampling(0.5)}, "logprobs with a temperature .*"),
        (False, {"guide": Guide("regex", r"\bx"), "end_id": 2}, "guided_decoding .* flags .*"),
        (True, {"logprobs": 0}, "logprobs"),
        (True, {"sampling": Sampling(1, min_p=0.1)}, "min_p"),
        (True, {"banned_sequences": ((1,),)}, "bad_words"),
        (True, {"sampling": Sampling(1, seed=5)}, "seed"),
        (True, {"sampling": Sampling(repetition_penalty=2)}, "repetition_penalty"),
        (True, {"end_id": 2, "min_tokens": 1}, "min_tokens"),
    ],
)
def test_setting_that_it_cannot_honour_is_refused_by_name(start, speculation, settings, name):
    engine = start(speculation=speculation)
    with pytest.raises(InvalidRequest, match=f"would not honour {name} as given"):
        engine.add(TokenRequest([20], max_tokens=1, **settings))
    assert not engine.busy


@pytest.mark.parametrize("speculation", [False, True])
@pytest.mark.parametrize(
    ("guide", "given"),
    [
        (Guide("json"), {"json_object": True}),
        (Guide("json_schema", "{}"), {"json": "{}"}),
        (Guide("regex", "a+"), {"regex": "a+"}),
        (Guide("ebnf_grammar", 'root ::= "a"'), {"grammar": 'root ::= "a"'}),
        (Guide("structural_tag", TAG), {"structural_tag": TAG}),
    ],
    ids=lambda each: getattr(each, "kind", ""),
)
def test_guide_is_passed_on_and_ends_with_the_tokenizers_end_token(
    start, speculation, guide, given
):
    engine = start(speculation=speculation)
    sequence = engine.add(TokenRequest([20], 9, end_id=3, stop_sequences=((2,),), guide=guide))
    assert (errors_of(engine), sequence.output) == ({sequence: "None"}, [21, 22, 23])
    passed = engine._llm.results[0]._parameters.guided_decoding
    assert passed == type(passed)(**given)


def test_guide_that_it_cannot_compile_is_the_clients_mistake(engine):
    engine.add(TokenRequest([20], 9, end_id=2, guide=Guide("regex", "[a")))
    while not (progress := engine.step()):
        pass
    assert (progress[0].error.code, engine.busy) == (Code.INVALID_ARGUMENT, False)


def test_each_token_that_is_kept_has_its_log_probability(engine):
    engine.add(TokenRequest([20], 9, stop_sequences=((22, 23),), logprobs=0))
    values = []
    while engine.busy:
        values += [logprob.value for each in engine.step() for logprob in each.scores.answer]
    assert values == pytest.approx([-math.log(1 + math.exp(-5))] * 3, rel=1e-4)


def test_tenants_salt_reaches_the_cache(engine):
    run(engine, *(TokenRequest([20], max_tokens=1, cache_salt=salt) for salt in ("a", "")))
    assert [each.cache_salt for each in engine._llm.results] == ["a", None]


def test_rope_saved_by_transformers_5_is_loaded(start, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "newer")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"], config["rope_scaling"]
    config["rope_parameters"] = LLAMA_3_ROPE | {"rope_theta": 500_000.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert start(folder)._llm.model.rope == (500_000, LLAMA_3_ROPE)


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("pattern", ["model.layers.0*", "model.layers.0", r"re:.*\.0\."])
def test_fp8_is_loaded_however_the_checkpoint_states_it(start, tiny, tmp_path, file, pattern):
    folder = mark_as_fp8(shutil.copytree(tiny, tmp_path / "fp8"), file, pattern)
    model = start(folder)._llm.model
    assert [{name.split(".")[2] for name in each} for each in (model.plain, model.scaled)] == [
        {"0"},
        {"1"},
    ]


def test_llm_class_adds_what_peft_would_whatever_an_adapters_settings(start, tiny, tmp_path):
    settings = {
        "usual": {},
        "patterned": {
            "target_modules": ["o_proj", "up_proj"],
            "layers_to_transform": 1,
            "use_rslora": True,
            "rank_pattern": {"o_proj": 12},
            "alpha_pattern": {"up_proj": 3},
        },
    }
    references = {x: write_adapter(tmp_path / x, tiny, **settings[x]) for x in settings}
    engine = start(adapters={name: tmp_path / name for name in settings})
    for name in ("", *settings):
        engine.add(TokenRequest([1], 1, adapter=name))
    plain, *results = engine._llm.results
    assert plain.lora is None
    for reference, result in zip(references.values(), results, strict=True):
        adapted = {x: each for x, each in reference.named_modules() if hasattr(each, "lora_A")}
        expected = {x: each.get_delta_weight("default").detach() for x, each in adapted.items()}
        torch.testing.assert_close({x: w for x, w in result.lora.items() if w.any()}, expected)
    with pytest.raises(InvalidRequest, match="holds no adapter 'other'"):
        engine.add(TokenRequest([1], 1, adapter="other"))
