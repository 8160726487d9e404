"""NVIDIA's wrappers and other LLMs that take text, on servers that we did not build."""

import asyncio

import pytest

from headrace.core.config.schema import Config
from headrace.core.contracts import text
from headrace.core.contracts.model_config import declare
from headrace.core.contracts.tensors import Tensor, TensorSpec
from headrace.core.errors import ConfigError
from headrace.scheduler.access.gate import load_keys
from headrace.scheduler.upstreams.triton import wire
from support.client import bearer, tensor_request, text_request, token_request
from support.fake_triton import EchoLlm, Model
from support.models import SMALL
from support.waiting import until

PROMPT = b"Tell me of the sea. " * 10
VLLM = {"sampling_parameters": "BYTES", "stream": "BOOL"}
LLM_API = {"sampling_param_max_tokens": "INT32", "streaming": "BOOL"}


class Writer(Model):
    """Gives each of `texts` in a response, unless other outputs are asked for."""

    def __init__(self, name, inputs, texts=(b"word",)):
        super().__init__(name)
        specs = [TensorSpec(*each) for each in inputs.items()]
        outputs = [text.OUTPUTS["text_output"], TensorSpec("cum_log_probs", "FP32")]
        self.config = declare(name, [text.TEXT_INPUT, *specs], outputs, streams=True)
        self.texts = texts

    async def respond(self, call):
        names = [each.name for each in call.request.outputs] or ["text_output"]
        for each in self.texts:
            yield [Tensor(names[0], "BYTES", (1,), [each])]


def repository(*, path="/a", version=-1, first_step="preprocessing", **tuning):
    ensemble = Writer("ensemble", {"max_tokens": "INT32", "beam_width": "INT32"})
    for name in (first_step, "tensorrt_llm", "postprocessing"):
        ensemble.config.ensemble_scheduling.step.add(model_name=name, model_version=version)
    engine = EchoLlm("tensorrt_llm")
    for key, value in {"gpt_model_path": path, **tuning}.items():
        engine.config.parameters[key].string_value = value
    return ensemble, engine, Model(first_step), Model("postprocessing")


def configured(replicas, name="chat", model_name="ensemble"):
    pools = {"p": {"triton": [each.option for each in replicas], "model_name": model_name}}
    return {name: {"source": SMALL, "pools": pools}}


def asking(*given, **parameters):
    types = {bytes: "BYTES", bool: "BOOL", int: "INT32"}
    inputs = [("text_input", PROMPT), *given]
    tensors = [Tensor(name, types[type(value)], (1,), [value]) for name, value in inputs]
    return tensor_request("m", *tensors, **parameters)


async def test_wrapper_of_another_engine_is_left_out(rig):
    kinds = repository(path="/b"), repository(), repository(max_queue_size="9")
    odd, *usual = replicas = [await rig.replica(*each) for each in kinds]
    gateway = await rig.configured(models=configured(replicas))
    serving = {each.replica.spec.name for each in gateway.fleet.hosts("chat")}
    assert serving == {each.spec.name for each in usual}
    conflict = (await gateway.status())["conflicts"][0]
    assert odd.spec.name in conflict
    assert "parameters.gpt_model_path of tensorrt_llm" in conflict


@pytest.mark.parametrize(("version", "sent"), [(-1, ""), (1, "1")])
async def test_engine_is_asked_for_the_version_that_its_step_names(rig, version, sent):
    replica = await rig.replica(*repository(version=version))
    gateway = await rig.configured(models=configured([replica]))
    await gateway.client.infer(text_request("chat", "hi"))
    request = replica.calls[-1].request
    assert (request.model_name, request.model_version) == ("tensorrt_llm", sent)


async def test_config_under_the_engines_own_name_keeps_every_client(rig):
    replica = await rig.replica(*repository())
    gateway = await rig.configured(models=configured([replica], "tensorrt_llm", None))
    for request in (text_request("ensemble", "hi"), token_request("tensorrt_llm", [5], 1)):
        await gateway.client.infer(request)
        assert replica.calls[-1].request == request


async def test_what_only_the_model_takes_passes_through(rig):
    replica = await rig.replica(*repository())
    gateway = await rig.configured(models=configured([replica]))
    for width in (1, 2):
        await gateway.client.infer(text_request("chat", "hi", beam_width=width))
        await gateway.post("/v2/models/chat/generate", {"text_input": "hi", "beam_width": width})
    (with_output := text_request("chat", "hi")).outputs.add(name="cum_log_probs")
    await gateway.client.infer(with_output)
    batch = Tensor("text_input", "BYTES", (2, 1), [b"a", b"b"])
    await gateway.client.infer(tensor_request("chat", batch))
    asked = [each.request.model_name for each in replica.calls]
    assert asked == ["tensorrt_llm"] * 2 + ["ensemble"] * 4
    code, _ = await gateway.client.refusal(text_request("chat", "hi", num_return_sequences=2))
    assert code == "INVALID_ARGUMENT"


@pytest.mark.parametrize(("adds", "sent"), [("true", b"system"), ("false", b"<|im_start|>system")])
async def test_opening_token_is_sent_where_the_model_adds_none(
    rig, small_codec, monkeypatch, adds, sent
):
    monkeypatch.setattr(small_codec, "_opening", small_codec.tokenizer.encode("<|im_start|>"))
    models = repository(first_step="mine")
    models[2].config.parameters["add_special_tokens"].string_value = adds
    replica = await rig.replica(*models)
    gateway = await rig.configured(models=configured([replica]))
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    await gateway.post("/v1/chat/completions", body)
    assert replica.calls[-1].request.raw_input_contents[0][4:].startswith(sent)


async def test_misspelt_model_name_is_reported_with_what_the_server_holds(rig, caplog):
    replica = await rig.replica(*repository())
    gateway = await rig.configured(models=configured([replica], model_name="ensembel"))
    (conflict,) = (await gateway.status())["conflicts"]
    assert "no model ensembel ready, and holds ensemble, postprocessing" in conflict
    assert caplog.text.count(conflict) == 1
    code, words = await gateway.client.refusal(text_request("chat", "hi"))
    assert (code, "as it is configured" in words) == ("UNAVAILABLE", True)


async def test_log_says_once_that_our_router_hides_an_ensemble(rig, caplog):
    models = configured([await rig.replica(*repository())])
    gateway = await rig.configured(models=models, intents={"talk": {"model": "chat"}})
    gateway.fleet.rebuild()
    assert caplog.text.count("intents take the name ensemble") == 1


@pytest.mark.parametrize(
    ("inputs", "request_"),
    [
        (VLLM, asking(("sampling_parameters", b'{"max_tokens": 2000}'), max_tokens=1)),
        (VLLM, asking(("sampling_parameters", b'{"max_tokens": 200, "n": 10}'))),
        (VLLM, asking(max_tokens=2000)),
        (LLM_API, asking(("sampling_param_max_tokens", 2000))),
    ],
)
async def test_open_request_holds_its_limit_against_the_keys(rig, keys, inputs, request_):
    replica = await rig.replica(model := Writer("m", inputs))
    gateway = await rig.front([replica], **keys(app={"tokens_per_minute": 1000}))
    model.gate.clear()
    first = asyncio.create_task(gateway.client.infer(request_, metadata=bearer("app")))
    await until(lambda: replica.calls)
    second = gateway.client.refusal(request_, metadata=bearer("app"), timeout=5)
    assert (await second)[0] == "RESOURCE_EXHAUSTED"
    model.gate.set()
    await first


async def test_answer_that_is_not_shown_is_charged_at_its_limit(rig):
    gateway = await rig.front([await rig.replica(Writer("m", VLLM))])
    (request := asking(max_tokens=200)).outputs.add(name="finish_reason")
    await gateway.client.infer(request)
    assert await gateway.metric("headrace_tokens_total", kind="output") == 200


async def test_answer_that_is_not_waited_for_is_charged(rig):
    replica = await rig.replica(model := Writer("m", VLLM))
    gateway = await rig.front([replica], request_timeout_s=0.2)
    model.gate.clear()
    assert (await gateway.client.refusal(asking(max_tokens=2)))[0] == "DEADLINE_EXCEEDED"
    assert await gateway.metric("headrace_tokens_total", kind="output") == 2


@pytest.mark.parametrize(
    ("inputs", "given", "texts"),
    [
        (LLM_API, [("streaming", True)], [PROMPT + b"word" * n for n in range(1, 21)]),
        (LLM_API, [], [PROMPT + b"word" * 20]),
        (VLLM, [("stream", True)], [PROMPT + b"word"] + [b"word"] * 19),
    ],
    ids=["cumulative", "whole", "in pieces"],
)
async def test_text_is_charged_once_and_its_prompt_is_no_output(rig, inputs, given, texts):
    gateway = await rig.front([await rig.replica(Writer("m", inputs, texts))])
    await gateway.client.stream(asking(*given))
    assert await gateway.metric("headrace_tokens_total", kind="output") == 20


def test_tenants_with_no_config_are_told_only_of_the_flag(keys):
    config = Config(gateway={"keys_file": keys(a={}, b={})["keys_file"]})
    with pytest.raises(ConfigError, match=r"reveal; allow that with --share-prefix-cache$"):
        load_keys(config)


CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
JSON = {"response_format": {"type": "json_object"}}
GUIDED = {"guided_decoding_guide_type": "BYTES", "guided_decoding_guide": "BYTES"}


async def test_a_model_that_gives_text_calls_tools_too(rig):
    texts = (b"Wait. <tool_", b'call>{"name": "now", "argum', b'ents": {"a": 1}}</tool_call>')
    gateway = await rig.configured(
        models=configured([await rig.replica(Writer("ensemble", VLLM, texts))])
    )
    tools = [{"type": "function", "function": {"name": "now"}}]
    (choice,) = (await gateway.openai().chat.completions.create(**CHAT, tools=tools)).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert (call.function.name, call.function.arguments) == ("now", '{"a": 1}')


async def test_a_model_that_gives_text_gets_a_guide_if_it_has_the_inputs(rig):
    replica = await rig.replica(Writer("ensemble", {"max_tokens": "INT32"} | GUIDED, [b"{}"]))
    gateway = await rig.configured(models=configured([replica]))
    assert (await gateway.post("/v1/chat/completions", CHAT | JSON))[0] == 200
    sent = {each.name: each.values for each in wire.read_inputs(replica.calls[0].request)}
    assert sent["guided_decoding_guide_type"] == [b"json"]


@pytest.mark.parametrize("inputs", [VLLM, LLM_API])
async def test_what_a_model_that_gives_text_cannot_honour_is_refused_by_name(rig, inputs):
    replica = await rig.replica(Writer("ensemble", inputs))
    gateway = await rig.configured(models=configured([replica]))
    for more, named in (
        (JSON, "response_format"),
        ({"logprobs": 1}, "logprobs"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"stop_token_ids": [5]}, "stop_token_ids"),
        ({"prompt": [5, 6]}, "token ids"),
    ):
        body = {"model": "chat", "prompt": "Hi", "temperature": 0} | more
        assert named in (await gateway.refusal("/v1/completions", body))["message"]
    assert not replica.calls
