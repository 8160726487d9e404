"""The routing table that the gateway and the repository's router share."""

from collections.abc import Mapping
from dataclasses import dataclass

from headrace.core.config.schema import Intent
from headrace.core.text.chat import Message

CLASSIFIED_CHARS = 2000
"""The classifier judges a text by its start, so no more than this is sent to it."""


@dataclass(frozen=True, slots=True)
class Route:
    """The LLM that answers a request, and the intent that chose it, if one did."""

    model: str
    intent_name: str | None = None
    intent: Intent | None = None


@dataclass(frozen=True, slots=True)
class IntentTable:
    intents: Mapping[str, Intent]
    default: str

    def route(self, name: str | None) -> Route:
        """No name, or one that only the classifier knows, gives the default intent."""
        known = name if name is not None and name in self.intents else self.default
        intent = self.intents[known]
        return Route(intent.model, known, intent)


def conversation(intent: Intent, text: str) -> list[Message]:
    """The intent's prompt, its worked examples, and then the client's text."""

    def asking(content: str) -> Message:
        return Message(role="user", content=intent.template.replace("{text}", content))

    messages = [Message(role="system", content=intent.prompt)] if intent.prompt else []
    for shot in intent.shots:
        messages += [asking(shot.user), Message(role="assistant", content=shot.assistant)]
    return [*messages, asking(text)]
