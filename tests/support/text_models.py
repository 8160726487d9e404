"""Folders whose tokenizer and template behave as each family's do. They have no weights."""

import json

from headrace.core.requests import ChatOptions, TextRequest, Tools
from headrace.core.text.codec import TextCodec
from headrace.core.text.completion import Completion
from support.models import edit_json, write_sentencepiece_model

END = 2

_ALTERNATING = """
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('take turns') }}{% endif %}
{%- endfor %}"""

_MISTRAL = (
    "{% set turns = messages %}"
    + _ALTERNATING
    + """
{{- bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in turns %}
  {%- for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id or 'x' * 9] %}
    {%- if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}
  {%- endfor %}
  {%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]
  {%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}
  {%- elif m.tool_calls %}CALLS_GO_HERE{{ eos_token }}
  {%- else %}{{ m.content + eos_token }}{% endif %}
{%- endfor %}"""
)
_MISTRAL_TOKENS = ["[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]"]

_HERMES = """
{%- if tools %}<|im_start|>system
Answer in <tool_call> tags. {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {%- generation %}{{ m.content }}{% endgeneration %}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}THOUGHT{% endif %}"""
_SWITCH = "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
_HERMES_TOKENS = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "<think>", "</think>"]

# Each has a template, special tokens, and other added tokens.
FAMILIES = {
    "qwen3": (_HERMES.replace("THOUGHT", _SWITCH), *_HERMES_TOKENS),
    "always thinks": (_HERMES.replace("THOUGHT", "{{ '<think>\n' }}"), *_HERMES_TOKENS),
    "llama": (
        """{{ bos_token }}{% if tools is not none %}ipython {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|header|>{{ m.role + '\n' }}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- {'name': f.name, 'parameters': f.arguments} | tojson }}
  {%- else %}{{ m.content | trim }}{% endif %}<|eot|>
{%- endfor %}{% if add_generation_prompt %}<|header|>assistant{% endif %}""",
        ["<|header|>", "<|python_tag|>"],
        [],
    ),
    "older mistral": (
        _MISTRAL.replace(
            "CALLS_GO_HERE",
            "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
        ),
        _MISTRAL_TOKENS,
        [],
    ),
    "mistral": (
        _MISTRAL.replace(
            "CALLS_GO_HERE",
            "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
            "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        ),
        [*_MISTRAL_TOKENS, "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "granite": (
        "{% if tools %}<|role|>Write <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|role|>{{ m.role }} {{ m.content }}{% endfor %}<|role|>assistant",
        ["<|role|>", "<|tool_call|>"],
        [],
    ),
    "phi4": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}<|assistant|>",
        ["<|end|>", "<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"],
        [],
    ),
    # The first Phi-3 drops a system message without a word.
    "phi3": (
        "{{ bos_token }}{% for m in messages if m.role in ['user', 'assistant'] %}"
        "<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endfor %}<|assistant|>",
        ["<|user|>", "<|assistant|>", "<|end|>"],
        [],
    ),
    "gemma3": (
        "{% set has_system = messages[0].role == 'system' %}"
        "{% set turns = messages[1:] if has_system else messages %}"
        + _ALTERNATING
        + "{{- bos_token }}{% for m in turns %}<start_of_turn>"
        "{{ 'model' if m.role == 'assistant' else m.role }} "
        "{% if loop.first and has_system %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "{{ m.content | trim }}<end_of_turn>{% endfor %}<start_of_turn>model",
        ["<start_of_turn>", "<end_of_turn>"],
        [],
    ),
    # Its calls are not JSON, so its template is not given the tools.
    "xml": (
        "{{ tools or '' }}{% for m in messages %}<|role|>{{ m.role }} {{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
        "{{ c.function.arguments.values() | join }}{% endfor %}{% endfor %}<|role|>assistant",
        ["<|role|>"],
        [],
    ),
}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"Gives the {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = (tool("weather", city={"type": "string"}), tool("time"))


def call(call_id, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def user(content):
    return {"role": "user", "content": content}


def write_family(folder, family):
    template, special, added = FAMILIES[family]
    write_sentencepiece_model(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens, flags = tokenizer["added_tokens"], tokenizer["added_tokens"][0]
    for token, text in enumerate([*special, *added], start=len(tokenizer["model"]["vocab"])):
        tokens.append(flags | {"id": token, "content": text, "special": text in special})
    edit_json(folder / "tokenizer.json", added_tokens=tokens)
    edit_json(folder / "config.json", max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def family_codecs(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return {name: TextCodec(write_family(folder("family"), name)) for name in FAMILIES}


def chat(codec, *messages, tools=None, reasoning=None, variables=None, intent=None, **fields):
    """`tools` holds the settings of `TOOLS`, and offers them even if it is empty."""
    offered = None if tools is None else Tools(**{"definitions": TOOLS} | tools)
    options = ChatOptions(offered, variables or {}, reasoning)
    messages = messages or (user("hi"),)
    return Completion(codec, TextRequest("hi", messages=messages, chat=options, **fields), intent)


def prompt_of(completion, asked=None):
    tokens = (asked or completion.token_request).prompt
    return completion.codec.decode(tokens)


def tokens_of(codec, text):
    return codec.continuation("\n" + text)[1:]


def joined(events):
    """The reasoning, the text, each call's name and arguments, and why it ended."""
    events, calls = [each for each in events if each], []
    for delta in (delta for event in events for delta in event.calls):
        assert (delta.index == len(calls)) == bool(delta.id) == bool(delta.name)
        if delta.name:
            calls.append((delta.name, ""))
        calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.arguments)
    reasoning, text = ("".join(getattr(x, key) for x in events) for key in ("reasoning", "text"))
    return reasoning, text, calls, events[-1].finish.reason


def answer(completion, text):
    events = [completion.feed([each]) for each in tokens_of(completion.codec, text)]
    return joined([*events, completion.finish()])
