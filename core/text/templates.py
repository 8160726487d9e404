"""Finding and running a model's Jinja templates. They come with a model, so they are sandboxed."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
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
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **constants}
        try:
            self._template = _environment(spellings).from_string(source, globals=given)
        except jinja2.TemplateError as error:
            raise SetupError(f"the model's chat template is not valid Jinja: {error}") from None
        # Jinja copies its chain of globals for each render, which takes longer than most templates.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables, messages=messages)
        except jinja2.TemplateError as error:
            problem = str(error)[:_MESSAGE_CHARS]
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

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """It replaces text through `Spellings`, whether a template uses the method or the filter."""

    def __init__(self, spellings: Spellings) -> None:
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._spellings = spellings
        self.filters["replace"] = self._replace

    def getattr(self, obj: Any, attribute: str) -> Any:
        if attribute == "replace" and isinstance(obj, str):
            return functools.partial(self._spellings.replaced, obj)
        return super().getattr(obj, attribute)

    def _replace(self, text: Any, old: Any, new: Any, count: int | None = None) -> str:
        count = -1 if count is None else count
        return self._spellings.replaced(str(text), str(old), str(new), count)


def _environment(spellings: Spellings) -> jinja2.Environment:
    """The settings and helpers that templates written for transformers count on."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = _Sandbox(spellings)
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
