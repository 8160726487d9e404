"""Guides and reasoning on the text contract, and the config's keys for a model's text."""

import json

import pytest

from headrace.core.requests import Guide
from headrace.core.text.codec import TextCodec
from support.client import text_request
from support.scripted_llm import ScriptedLlm
from support.text_models import write_family

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
ANSWER = '{"ok": true}'


class Thinker(ScriptedLlm):
    def __init__(self, tokenizer):
        super().__init__("llm", tokenizer, self._say)
        self.asked = []

    def _say(self, asked):
        self.asked.append(asked)
        prompt = self.tokenizer.decode(asked.prompt)
        if asked.guide or prompt.endswith("</think>\n\n"):
            return "<s>" + ANSWER  # the special token keeps a space from the text
        return (
            "<s>why</think>" if prompt.endswith("<think>\n") else "<think>why</think><s>" + ANSWER
        )


@pytest.fixture
async def serve(rig, tmp_path):
    llm = Thinker(TextCodec(write_family(tmp_path, "qwen3")).tokenizer)
    pools = {"p": {"triton": [(await rig.replica(llm)).option]}}
    intents = {"free": {"model": "llm"}, "fixed": {"model": "llm", "json_schema": SCHEMA}}

    async def start(**settings):
        model = {"source": str(tmp_path), "pools": pools} | settings
        return llm, await rig.loaded(models={"llm": model}, intents=intents)

    return start


@pytest.mark.parametrize("intent", ["free", "fixed"])
async def test_reasoning_is_an_output_of_its_own(serve, intent):
    llm, gateway = await serve()
    whole = await gateway.client.infer(text_request(intent, "hi"))
    assert (whole.outputs["reasoning_output"], whole.text) == (b"why", ANSWER)
    guides = [each.guide for each in llm.asked]
    assert guides == (
        [None, Guide("json_schema", json.dumps(SCHEMA))] if intent == "fixed" else [None]
    )
    (streamed,) = await gateway.client.stream(text_request(intent, "hi", stream=True))
    assert (streamed.outputs["reasoning_output"], streamed.text) == (b"y", ANSWER)
    *_, body = await gateway.post(f"/v2/models/{intent}/generate", {"text_input": "hi"})
    reply = json.loads(body)
    assert (reply["reasoning_output"], reply["text_output"]) == ("why", ANSWER)


@pytest.mark.parametrize(
    "settings", [{"reasoning": False}, {"template_variables": {"enable_thinking": False}}]
)
async def test_config_turns_reasoning_off(serve, settings):
    _, gateway = await serve(**settings)
    answer = await gateway.client.infer(text_request("free", "hi"))
    assert answer.text == ANSWER
    assert "reasoning_output" not in answer.outputs


async def test_tritons_guided_inputs_reach_the_engine_or_are_refused(serve):
    llm, gateway = await serve()

    async def ask(kind, guide):
        given = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
        return (await gateway.client.stream(text_request("llm", "hi", **given)))[0]

    assert (await ask("regex", "a+")).text == ANSWER
    assert llm.asked.pop().guide == Guide("regex", "a+")
    assert "guided_decoding_guide_type is 'yaml'" in (await ask("yaml", "a")).error
    assert "uniqueItems" in (await ask("json_schema", '{"uniqueItems": true}')).error
    assert not llm.asked
