"""The routing table that the gateway and the repository's router share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace.core.config.schema import Intent
from headrace.core.requests import Message, TextRequest

CLASSIFIED_CHARS = 2000
"""The classifier judges a text by its start, so no more than this is sent to it."""


@dataclass(frozen=True, slots=True)
class Route:
    """The LLM that answers a request, and the intent that chose it, if one did."""

    model: str
    intent_name: str | None = None
    intent: Intent | None = None
    adapter: str = ""

    @property
    def answerer(self) -> str:
        """As the config names it."""
        return self.adapter or self.model


@dataclass(frozen=True, slots=True)
class IntentTable:
    intents: Mapping[str, Intent]
    default: str
    adapter_bases: Mapping[str, str] = field(default_factory=dict)

    def route(self, name: str | None) -> Route:
        """No name, or one that only the classifier knows, gives the default intent."""
        known = name if name is not None and name in self.intents else self.default
        intent = self.intents[known]
        if base := self.adapter_bases.get(intent.model):
            return Route(base, known, intent, intent.model)
        return Route(intent.model, known, intent)


def chat_messages(request: TextRequest, intent: Intent | None) -> list[Message]:
    """The intent's prompt, its worked examples, and then the client's own. None for plain text."""
    if intent is None:
        return list(request.messages)

    def asking(content: str) -> Message:
        return Message(role="user", content=intent.template.replace("{text}", content))

    given = request.messages or (Message(role="user", content=request.text),)
    # Templates take one system message, at the start.
    rules = [intent.prompt, *(each["content"] for each in given if each["role"] == "system")]
    system = "\n\n".join(filter(None, rules))
    messages = [Message(role="system", content=system)] if system else []
    for shot in intent.shots:
        messages += [asking(shot.user), Message(role="assistant", content=shot.assistant)]
    said = (each for each in given if each["role"] != "system")
    return messages + [asking(each["content"]) if each["role"] == "user" else each for each in said]
