import json

import pytest

from headrace.core.config.schema import Intent
from headrace.core.config.texts import TextSettings
from headrace.core.errors import InvalidRequest
from headrace.core.requests import Guide, TextRequest
from headrace.core.text.codec import TextCodec
from headrace.core.text.completion import Completion
from support.text_models import (
    END,
    answer,
    chat,
    family_codecs,
    joined,
    prompt_of,
    tokens_of,
    user,
    write_family,
)

CLOSED = "<think>\n\n</think>\n\n"
GUIDE = Guide("json")


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    return family_codecs(tmp_path_factory)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("family", "written", "reasoning", "text"),
    [
        ("qwen3", "<think>\nOne.\n\nTwo.\n</think>\n\nThree. ", "One.\n\nTwo.", "Three. "),
        ("qwen3", "<think>\nStill at it", "Still at it", ""),
        ("qwen3", "\nUse <think> and </think>.", "", "\nUse <think> and </think>."),
        ("always thinks", "One.\n</think>\n\nTwo.", "One.", "Two."),
        ("mistral", "[THINK]One.[/THINK]Two.[THINK]", "One.", "Two."),
        ("llama", "<think>One.</think>Two.", "", "<think>One.</think>Two."),
    ],
)
def test_reasoning_is_split_from_the_answer(codecs, stream, family, written, reasoning, text):
    assert answer(chat(codecs[family], stream=stream), written) == (reasoning, text, [], "stop")


def test_long_answer_is_parsed_as_it_is_made_even_if_the_client_does_not_stream(codecs):
    assert chat(codecs["qwen3"]).token_request.stream
    assert not chat(codecs["qwen3"], max_tokens=100).token_request.stream
    assert not chat(codecs["qwen3"], reasoning=False).token_request.stream


def test_plain_prompt_is_continued_as_it_is(codecs):
    completion = Completion(codecs["qwen3"], TextRequest("the"), None)
    assert answer(completion, "<think>a</think>b")[:2] == ("", "<think>a</think>b")


def test_reasoning_tokens_are_counted(codecs):
    completion = chat(codecs["qwen3"])
    completion.feed(tokens_of(codecs["qwen3"], "<think>xyz</think>xy"))
    finish = completion.finish().finish
    assert (finish.reasoning_tokens, finish.output_tokens) == (5, 7)


def test_call_inside_reasoning_is_only_thought_of(codecs):
    call = '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
    read = answer(chat(codecs["qwen3"], tools={}), f"<think>{call}</think>\n\n{call}")
    assert read == (call, "", [("time", "{}")], "tool_calls")


@pytest.mark.parametrize("family", ["qwen3", "always thinks"])
def test_reasoning_is_turned_off_by_the_request_the_intent_or_the_model(codecs, family):
    codec, quiet = codecs[family], codecs[family].configured(TextSettings(reasoning=False))
    intent = Intent(model="m", reasoning=False)
    for completion in (chat(codec, reasoning=False), chat(codec, intent=intent), chat(quiet)):
        assert prompt_of(completion).endswith(CLOSED)
        assert answer(completion, "Yes.")[:2] == ("", "Yes.")
    for completion in (chat(codec), chat(quiet, reasoning=True, intent=intent)):
        assert not prompt_of(completion).endswith(CLOSED)
    assert not codec.can_stand_for(quiet)


def test_templates_own_switch_is_a_variable(codecs):
    off = {"enable_thinking": False}
    assert prompt_of(chat(codecs["qwen3"], variables=off)).endswith(CLOSED)
    quiet = codecs["qwen3"].configured(TextSettings(template_variables=off))
    assert prompt_of(chat(quiet)).endswith(CLOSED)
    assert not prompt_of(chat(quiet, reasoning=True)).endswith(CLOSED)


def test_model_that_cannot_reason_refuses_to(codecs):
    assert prompt_of(chat(codecs["llama"], reasoning=False)) == prompt_of(chat(codecs["llama"]))
    with pytest.raises(InvalidRequest, match="does not reason"):
        chat(codecs["llama"], reasoning=True)


def test_intent_keeps_the_reasoning_of_earlier_turns(codecs):
    earlier = {"role": "assistant", "content": "b", "reasoning_content": "why"}
    intent = Intent(model="m", template="Q: {text}")
    prompt = prompt_of(chat(codecs["qwen3"], user("a"), earlier, user("c"), intent=intent))
    assert "Q: a<|im_end|><|im_start|>assistant\n<think>why</think>b" in prompt


@pytest.mark.parametrize("family", ["qwen3", "always thinks"])
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "ended"])
@pytest.mark.parametrize("stop_words", [(), ("</think>!",)])
def test_guide_begins_in_a_second_call_after_free_reasoning(codecs, family, closes, stop_words):
    codec = codecs[family]
    completion = chat(codec, guide=GUIDE, max_tokens=50, stream=True, stop_words=stop_words)
    first, closer = completion.remaining(), codec.tokenizer.token_id("</think>")
    assert prompt_of(completion, first).endswith("assistant\n<think>\n")
    assert (first.guide, first.end_id, first.stop_sequences) == (
        None,
        None,
        ((closer,), (2,), (3,)),
    )

    events = [completion.feed([*tokens_of(codec, "why"), closer if closes else END])]
    assert completion.goes_on
    assert not completion.done
    second = completion.remaining()
    assert prompt_of(completion, second).endswith("<think>\nwhy</think>\n\n")
    assert (second.guide, second.end_id, second.answered_tokens) == (GUIDE, END, 0)
    assert second.max_tokens == 50 - 3 - closes

    events.append(completion.feed(tokens_of(codec, '{"a"')))
    resumed = completion.remaining()
    assert prompt_of(completion, resumed).endswith('</think>\n\n{"a"')
    assert (resumed.guide, resumed.answered_tokens) == (GUIDE, 4)
    events.append(completion.feed(tokens_of(codec, ":1}")))
    assert not completion.goes_on
    assert joined([*events, completion.finish()]) == ("why", '{"a":1}', [], "stop")


def test_required_call_follows_the_reasoning(codecs):
    completion = chat(codecs["qwen3"], tools={"choice": "required", "named": "time"})
    completion.feed(tokens_of(codecs["qwen3"], "why</think>"))
    assert prompt_of(completion, completion.remaining()).endswith("why</think>\n\n<tool_call>\n")
    read = answer(completion, '{"name": "time", "arguments": {}}')
    assert read == ("why", "", [("time", "{}")], "tool_calls")


def test_reasoning_that_uses_every_token_has_no_second_call(codecs):
    completion = chat(codecs["qwen3"], guide=GUIDE, max_tokens=4)
    assert answer(completion, "why</think>") == ("why", "", [], "length")
    assert not completion.goes_on


def test_second_call_fits_the_context(codecs):
    codec = codecs["qwen3"].within(100)
    completion = chat(codec, guide=GUIDE)
    completion.feed([*tokens_of(codec, "why"), END])
    second = completion.remaining()
    assert len(second.prompt) + second.max_tokens == 100


def test_closer_of_several_tokens_ends_the_first_call(tmp_path):
    write_family(tmp_path, "granite")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }} <think>{# </think> #}")
    completion = chat(codec := TextCodec(tmp_path), guide=GUIDE, stream=True)
    assert list(completion.token_request.stop_sequences[0]) == tokens_of(codec, "</think>")
    assert completion.feed(tokens_of(codec, "why</think>")).reasoning == "why"
    assert completion.feed(tokens_of(codec, " and on")) is None
    assert prompt_of(completion, completion.remaining()).endswith("why</think>\n\n")
    assert answer(completion, "{}")[:2] == ("", "{}")


def test_guide_without_reasoning_takes_one_call(codecs):
    for completion in (
        chat(codecs["qwen3"], guide=GUIDE, reasoning=False),
        chat(codecs["mistral"], guide=GUIDE),
    ):
        assert completion.remaining().guide == GUIDE
        assert json.loads(answer(completion, "{}")[1]) == {}


@pytest.mark.parametrize("stream", [False, True])
def test_granites_marks_around_the_answer_are_taken_off(tmp_path, stream):
    template = "{% if thinking %}Use <think></think>, then <response></response>.{% endif %}Go"
    (write_family(tmp_path, "granite") / "chat_template.jinja").write_text(template)
    codec = TextCodec(tmp_path)
    for written, reasoning, text in [
        ("<think>Hm.</think>\n<response>\nYes, a < b.\n</response>\n", "Hm.", "Yes, a < b."),
        ("<think>Hm.</think><response>Cut sh", "Hm.", "Cut sh"),
        ("<think>Hm.</think>Bare.", "Hm.", "Bare."),
        ("<response>XML</response>", "", "<response>XML</response>"),
    ]:
        assert answer(chat(codec, reasoning=True, stream=stream), written)[:2] == (reasoning, text)
