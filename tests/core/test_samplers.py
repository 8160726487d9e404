"""What each of TensorRT-LLM's samplers would ignore, read from a model's configuration."""

import json
from dataclasses import replace

import pytest
from tritonclient.grpc import model_config_pb2

from headrace.builders.repository import model_configs
from headrace.builders.tensorrt.engine import BuiltEngine
from headrace.core.config.models import Llm
from headrace.core.contracts.samplers import SETTINGS, sampler_of, settings_used
from headrace.core.errors import InvalidRequest
from headrace.core.requests import Guide, Sampling, TokenRequest

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
EVERYTHING = TokenRequest(
    [1],
    max_tokens=9,
    min_tokens=2,
    sampling=Sampling(temperature=0.7, top_k=40, top_p=0.9, seed=7, **PENALTIES),
    end_id=2,
    banned_sequences=((5,), (6, 7)),
)
COUNT_THE_PROMPT = {"presence_penalty", "frequency_penalty"}
GREEDY_ONLY = {*PENALTIES, "bad_words", "temperature"}
TORCH = {*PENALTIES, "bad_words", "min_tokens", "seed"}


def ours(runtime, speculation=False, **settings):
    engine = {"runtime": runtime, "speculation": speculation, **settings}
    llm = Llm(source="-", context_tokens=64, engine=engine)
    if runtime == "tensorrt-llm":
        built = BuiltEngine("1.2.1", 1, 64, 64, paged_context=True, draft_tokens=15 * speculation)
        return model_configs.compiled("llm", llm, "engine", built)
    return (model_configs.llm if runtime == "torch" else model_configs.llm_api)("llm", llm, {})


def nvidias(backend="tensorrtllm", inputs=(), **parameters):
    return model_config_pb2.ModelConfig(
        backend=backend,
        input=[{"name": name} for name in inputs],
        parameters={key: {"string_value": value} for key, value in parameters.items()},
    )


def unhonoured(config, request, has_own_seed=True):
    return sampler_of(config).unhonoured(request, has_own_seed=has_own_seed)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (ours("torch"), set()),
        (ours("torch", speculation=True), set()),
        (ours("tensorrt-llm"), COUNT_THE_PROMPT),
        (ours("tensorrt-llm", speculation=True), GREEDY_ONLY),
        (ours("tensorrt-llm-api"), {"bad_words of several tokens"}),
        (ours("tensorrt-llm-api", speculation=True), TORCH),
        (nvidias(decoding_mode="${decoding_mode}", max_beam_width="${beams}"), COUNT_THE_PROMPT),
        (nvidias(decoding_mode="", lookahead_window_size="4"), GREEDY_ONLY),
        (nvidias("python", gpt_model_path="engine", decoding_mode="medusa"), GREEDY_ONLY),
        (nvidias(decoding_mode="eagle"), GREEDY_ONLY | {"min_tokens"}),
        (nvidias(max_beam_width="4"), COUNT_THE_PROMPT | {"temperature"}),
        (nvidias(decoding_mode="top_p"), COUNT_THE_PROMPT | {"top_k"}),
        (nvidias("python", ["sampling_param_temperature"]), TORCH),
        (nvidias("python", ["input_ids"]), set()),
    ],
    ids=lambda each: "",
)
def test_each_runtime_names_what_it_would_not_honour(config, names):
    assert sorted(unhonoured(config, EVERYTHING)) == sorted(names)


@pytest.mark.parametrize("runtime", ["torch", "tensorrt-llm", "tensorrt-llm-api"])
@pytest.mark.parametrize("speculation", [False, True])
@pytest.mark.parametrize("sampling", [Sampling(top_k=5000, seed=3), Sampling(0.7, top_k=1)])
def test_greedy_request_goes_anywhere(runtime, speculation, sampling):
    request = TokenRequest([1], 9, sampling=sampling, end_id=2, stop_sequences=((3,), (4, 5)))
    assert unhonoured(ours(runtime, speculation), request) == []


@pytest.mark.parametrize(
    ("mode", "top_k", "names"),
    [("top_k_top_p", 1024, []), ("top_k_top_p", 1025, ["top_k"]), ("top_k", 0, ["top_k"])],
)
def test_top_k_that_would_be_changed_is_named(mode, top_k, names):
    request = TokenRequest([1], 9, sampling=Sampling(1, top_k))
    assert unhonoured(nvidias(decoding_mode=mode), request) == names


def test_refusal_names_the_setting_and_the_reason():
    request = TokenRequest([1], 9, sampling=Sampling(temperature=1))
    with pytest.raises(InvalidRequest, match=r"honour temperature .* is lookahead") as refusal:
        sampler_of(nvidias(decoding_mode="lookahead")).fit(request, has_own_seed=False)
    assert refusal.value.param == "temperature"


def test_seed_that_we_drew_is_dropped_only_where_it_would_be_refused():
    request = TokenRequest([1], 9, sampling=Sampling(temperature=1, seed=77))
    seeds = [
        sampler_of(ours("tensorrt-llm-api", each)).fit(request, has_own_seed=False).sampling.seed
        for each in (False, True)
    ]
    assert seeds == [77, 0]


def test_min_tokens_holds_back_every_end_token_or_is_refused():
    def request(min_tokens):
        return TokenRequest([1], 9, min_tokens, end_id=2, stop_sequences=((3,), (4, 5)))

    engine = ours("tensorrt-llm")
    assert sampler_of(engine).fit(request(9), has_own_seed=False).banned_sequences == ((3,),)
    assert unhonoured(engine, request(8)) == ["min_tokens"]
    assert unhonoured(ours("tensorrt-llm", speculation=True), request(9)) == ["min_tokens"]
    assert sampler_of(ours("torch")).fit(request(9), has_own_seed=False) == request(9)


GUIDED = TokenRequest([1, 5], 9, end_id=2, guide=Guide("json"))
ASKS = {
    "min_p": TokenRequest([1], 9, sampling=Sampling(1, min_p=0.1)),
    "logit_bias": TokenRequest([1], 9, sampling=Sampling(logit_bias=((1, 2.0),))),
    "guided_decoding": GUIDED,
    "structural_tag": replace(GUIDED, guide=Guide("structural_tag", "{}")),
    "ebnf_grammar": replace(GUIDED, guide=Guide("ebnf_grammar", 'root ::= "a"')),
    "resuming": replace(GUIDED, answered_tokens=1),
    "logprobs": TokenRequest([1], 9, logprobs=0),
    "top_logprobs": TokenRequest([1], 9, logprobs=1),
    "prompt_logprobs": TokenRequest([1], 9, prompt_logprobs=0),
}


def with_parameters(**parameters):
    config = ours("tensorrt-llm")
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


@pytest.mark.parametrize(
    ("config", "honoured"),
    [
        (ours("torch", speculation=True), set(ASKS)),
        (ours("tensorrt-llm"), {"guided_decoding", "logprobs"}),
        (ours("tensorrt-llm", speculation=True), set()),
        (ours("tensorrt-llm-api"), set(ASKS) - {"resuming", "top_logprobs", "prompt_logprobs"}),
        (
            ours("tensorrt-llm-api", True),
            {"logit_bias", "guided_decoding", "structural_tag", "ebnf_grammar"},
        ),
        (with_parameters(guided_decoding_backend="", normalize_log_probs=""), set()),
        (with_parameters(xgrammar_tokenizer_info_path="${path}"), {"logprobs"}),
        (with_parameters(batch_scheduler_policy="max_utilization"), {"logprobs"}),
        (ours("tensorrt-llm", guided_decoding=False), {"logprobs"}),
        (nvidias("python", ["input_ids"]), set()),
    ],
    ids=lambda each: "",
)
def test_each_runtime_takes_the_guides_and_log_probabilities_that_it_honours(config, honoured):
    assert {name for name, each in ASKS.items() if not unhonoured(config, each, False)} == honoured


@pytest.mark.parametrize("runtime", ["tensorrt-llm", "tensorrt-llm-api"])
@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [
        ({"sampling": Sampling(1, top_k=5, top_p=0.5)}, False),
        ({"sampling": Sampling(0.5)}, True),
        ({"sampling": Sampling(repetition_penalty=1.1)}, True),
        ({"guide": Guide("json")}, True),
    ],
)
def test_log_probabilities_that_would_not_be_raw_are_refused(runtime, settings, is_refused):
    request = TokenRequest([1], 9, end_id=2, logprobs=0, **settings)
    assert [x.split()[0] for x in unhonoured(ours(runtime), request)] == ["logprobs"] * is_refused


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        (INTEGER | {"minimum": 1, "maximum": 5}, []),
        (STRING | {"pattern": r"^[(?|]\++(?:a|b)*?$"}, []),
        ({"$ref": "#/$defs/a", "title": "a", "$defs": {"a": STRING | {"format": "date"}}}, []),
        ({"type": "object", "properties": {"multipleOf": INTEGER}, "default": {"not": 1}}, []),
        (INTEGER | {"multipleOf": 7}, ["multipleOf"]),
        (INTEGER | {"minimum": 0, "maximum": 120}, ["minimum", "maximum"]),
        ({"type": "number", "exclusiveMinimum": 0}, ["exclusiveMinimum"]),
        (STRING | {"pattern": "^a+$", "maxLength": 2}, ["maxLength"]),
        (STRING | {"pattern": "(?i)a"}, ["\\b"]),
        (STRING | {"format": "regex"}, ["format"]),
        ({"allOf": [STRING, STRING]}, ["allOf"]),
        ({"anyOf": [STRING], "maxLength": 1}, ["maxLength"]),
        ({"$ref": "#anchor"}, ["$ref"]),
        ({"type": "array", "items": [INTEGER]}, ["items"]),
        ({"type": "object", "required": ["a"]}, ["required"]),
    ],
    ids=str,
)
def test_keyword_that_xgrammar_would_skip_is_named(schema, keywords):
    text = json.dumps({"type": "array", "items": {"properties": {"inner": schema}}})
    request = replace(GUIDED, guide=Guide("json_schema", text))
    assert [each.split()[-1] for each in unhonoured(ours("tensorrt-llm"), request)] == keywords
    assert unhonoured(ours("torch"), request) == []
    assert settings_used(request, has_own_seed=False) <= set(SETTINGS)


@pytest.mark.parametrize("settings", [{"end_id": None}, {"min_tokens": 2}])
def test_guide_that_xgrammar_could_not_end_is_refused(settings):
    with pytest.raises(InvalidRequest, match="with min_tokens or ignore_eos") as refusal:
        sampler_of(ours("tensorrt-llm")).fit(replace(GUIDED, **settings), has_own_seed=False)
    assert refusal.value.param == "response_format"


def test_compiled_engine_pauses_requests_only_where_it_takes_no_guide():
    configs = [ours("tensorrt-llm", guided_decoding=each) for each in (True, False)]
    policies = [each.parameters["batch_scheduler_policy"].string_value for each in configs]
    assert policies == ["guaranteed_no_evict", "max_utilization"]
