"""Finding and running a model's Jinja templates. They come with a model, so they are sandboxed."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headrace.core.checkpoint import read_settings
from headrace.core.errors import InvalidRequest, SetupError
from headrace.core.text.specials import Spellings

DEFAULT, TOOL_USE = "default", "tool_use"
_FILES = {DEFAULT: "chat_template.jinja", TOOL_USE: "additional_chat_templates/tool_use.jinja"}
_MESSAGE_CHARS = 300


class Template:
    def __init__(self, source: str, constants: Mapping[str, Any], spellings: Spellings) -> None:
        self.source = source
        self._spellings = spellings
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **constants}
        environment = _environment()
        try:
            _tag_own_texts(tree := environment.parse(source), spellings)
            self._template = environment.from_string(tree, globals=given)
        except jinja2.TemplateError as error:
            raise SetupError(f"the model's chat template is not valid Jinja: {error}") from None
        # Jinja copies its chain of globals for each render, which takes longer than most templates.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        """A spelling in a constant or a message is a special token only if it has been tagged."""
        try:
            return self._spellings.untagged(self._template.render(variables, messages=messages))
        except jinja2.TemplateError as error:
            problem = self._spellings.unmarked(str(error))[:_MESSAGE_CHARS]
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"it raised {type(error).__name__} on these messages, tools or variables"
        raise InvalidRequest(f"the model's chat template failed: {problem}")

    def trial(self, messages: Sequence[Any], **variables: Any) -> str:
        """For finding out what a template can do. It is empty if the template refuses."""
        try:
            return self.render(messages, variables)
        except InvalidRequest:
            return ""


def template_sources(folder: Path, tokenizer_settings: Mapping[str, Any]) -> dict[str, str]:
    """The default template and the one for tools. transformers never chooses any other."""
    paths = {name: folder / file for name, file in _FILES.items()}
    found = {name: _read(path) for name, path in paths.items() if path.exists()}
    if found:
        return found
    # Only the processor of a model that also sees has the second file.
    saved = tokenizer_settings.get("chat_template")
    saved = saved or read_settings(folder / "chat_template.json").get("chat_template")
    if isinstance(saved, list) and all(isinstance(each, dict) for each in saved):
        saved = {each.get("name"): each.get("template") for each in saved}
    named: dict[str, Any] = saved if isinstance(saved, dict) else {DEFAULT: saved}
    found = {name: named[name] for name in _FILES if named.get(name)}
    if not all(isinstance(each, str) for each in found.values()):
        raise SetupError(f"chat_template in {folder} must be a text, or a list of named ones")
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} tells a trainer which text is the assistant's. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _tag_own_texts(node: nodes.Node, spellings: Spellings, *, is_sought: bool = False) -> None:
    """A text that is only looked for, such as the < of `'<' in content`, begins no spelling."""
    if isinstance(node, nodes.TemplateData):
        node.data = spellings.tagged(node.data, may_go_on=True)
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        node.value = spellings.tagged(node.value, may_go_on=not is_sought)
    sought: Sequence[nodes.Node] = ()
    if isinstance(node, nodes.Compare | nodes.Operand) or (is_sought and _is_a_list(node)):
        sought = list(node.iter_child_nodes())
    elif isinstance(node, nodes.Filter | nodes.Test) or _calls_a_method(node):
        sought = node.args  # type: ignore[attr-defined]
    for child in node.iter_child_nodes():
        _tag_own_texts(child, spellings, is_sought=any(child is each for each in sought))


def _is_a_list(node: nodes.Node) -> bool:
    return isinstance(node, nodes.List | nodes.Tuple)


def _calls_a_method(node: nodes.Node) -> bool:
    """But for those that write their arguments out."""
    called = node.node if isinstance(node, nodes.Call) else None
    return isinstance(called, nodes.Getattr) and called.attr not in ("format", "join")


def _environment() -> jinja2.Environment:
    """The settings and helpers that templates written for transformers count on."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
