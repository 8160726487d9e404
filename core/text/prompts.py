"""A request's prompt, with the guide and the layout that its answer will have."""

from dataclasses import dataclass

from headrace.core.config.schema import Intent
from headrace.core.intents import chat_messages, plain_prompt
from headrace.core.requests import Guide, Message, TextRequest
from headrace.core.text.answers import Layout
from headrace.core.text.chat import Thought
from headrace.core.text.codec import TextCodec
from headrace.core.text.reasoning import GAP
from headrace.core.text.refusals import refusal_of
from headrace.core.text.tool_guides import (
    calls_as_list,
    calls_guide,
    checked_names,
    has_strict_tools,
    strict_guide,
)


@dataclass(slots=True)
class Bridge:
    """Reasoning is free and a guide is not, so each gets a call of its own to the engine."""

    closer: list[int]
    """The tokens that end the reasoning."""
    lead_in: list[int]
    """Those that we add after them, before the guided answer."""


@dataclass(slots=True)
class Prompt:
    tokens: list[int]
    marked: str
    """Its text, for `TextCodec.as_text`. Token ids have none."""
    guide: Guide | None
    continues_text: bool = True
    layout: Layout | None = None
    """None for an answer that is only text."""
    bridge: Bridge | None = None
    stop_words: tuple[str, ...] = ()
    """Beside the request's own."""


def compose(codec: TextCodec, request: TextRequest, intent: Intent | None) -> Prompt:
    """The request must have been through `with_intent`."""
    if request.prompt_ids:
        return Prompt(_checked_ids(codec, request, intent), "", request.guide)
    if intent and codec.chat is None:
        return _plain_intent(codec, request, intent)
    if intent or request.messages:
        return _chat(codec, request, chat_messages(request, intent))
    return Prompt(codec.encode_text(request.text), request.text, request.guide)


def _checked_ids(codec: TextCodec, request: TextRequest, intent: Intent | None) -> list[int]:
    if intent:
        raise refusal_of("prompt", "an intent takes text, and not token ids; name its model")
    ids = codec.fitting(list(request.prompt_ids))
    if min(ids) < 0 or max(ids) >= codec.model_tokens:
        problem = f"the prompt's token ids must be from 0 to {codec.model_tokens - 1}"
        raise refusal_of("prompt", f"{problem}; are they another tokenizer's?")
    return ids


def _plain_intent(codec: TextCodec, request: TextRequest, intent: Intent) -> Prompt:
    """With no chat template, the intent's own texts may hold special tokens."""
    options = request.chat
    uses_tools = any("tool_calls" in each or each["role"] == "tool" for each in request.messages)
    needs_template = {
        "tools": uses_tools or (options.tools and options.tools.choice != "none"),
        "reasoning_effort": options.reasoning,
        "continue_final_message": options.continue_final_message,
    }
    for name in filter(needs_template.get, needs_template):
        raise refusal_of(name, f"{name} needs a chat template, and the model has none")
    codec.refuse_hopeless([each["content"] for each in request.messages] or [request.text])
    marked, stop_words = plain_prompt(request, intent, codec.spellings.marked)
    tokens = codec.fitting(codec.framed(codec.spellings.encode(marked)))
    return Prompt(tokens, marked, request.guide, stop_words=stop_words)


def _chat(codec: TextCodec, request: TextRequest, messages: list[Message]) -> Prompt:
    options, guide = request.chat, request.guide
    names = checked_names(options.tools) if options.tools else frozenset()
    rendered = codec.render(messages, options)
    assert codec.chat
    marks = codec.chat.reasoning.marks
    if options.reasoning and not (marks or codec.chat.reasoning.switch):
        raise refusal_of("reasoning_effort", "the model does not reason; leave that setting out")

    tools = options.tools if options.tools and names and options.tools.choice != "none" else None
    format, lead_in = codec.chat.tools.format if tools else None, ""
    if tools and format and tools.choice == "required":
        guide = calls_guide(tools, format)
        lead_in = format.lead_in(as_list=calls_as_list(tools, format))
    elif tools and format and guide:
        guide = calls_guide(tools, format, or_else=guide)
    is_free = guide is None
    if tools and format and is_free and has_strict_tools(tools):
        guide = strict_guide(tools, format)

    marked, thought, bridge = rendered.marked, rendered.thought, None
    if guide and marks and thought in (Thought.EXPECTED, Thought.BEGUN):
        marked += marks.opener + "\n" if thought is Thought.EXPECTED else ""
        closer = codec.continuation("\n" + marks.closer)[len(codec.continuation("\n")) :]
        thought, bridge = Thought.BEGUN, Bridge(closer, codec.continuation(GAP + lead_in))
    elif not is_free:
        marked, thought = marked + lead_in, Thought.NONE

    layout = None
    if format or thought is not Thought.NONE:
        layout = Layout(
            marks=None if thought is Thought.NONE else marks,
            starts_in_reasoning=thought is Thought.BEGUN,
            format=format,
            names=names,
            only_one_call=bool(tools and not tools.parallel and is_free),
            is_guided=not is_free,
            has_only_calls=bool(tools and tools.choice == "required"),
        )
    reserved = len(bridge.closer + bridge.lead_in) if bridge else 0
    tokens = codec.fitting(codec.spellings.encode(marked), reserved)
    # A guide's first space is part of what it allows.
    continues_text = options.continue_final_message or not is_free
    return Prompt(tokens, marked, guide, continues_text, layout, bridge)
