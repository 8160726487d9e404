"""What the config says of an LLM's text, beyond the model's own files."""

from typing import Self

from pydantic import JsonValue, model_validator

from headrace.core.config.sections import Section, WrongKey

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")
"""A chat template gets these from the request itself."""


class TextSettings(Section):
    reasoning: bool | None = None
    template_variables: dict[str, JsonValue] = {}
    generation_config: bool = True

    @model_validator(mode="after")
    def _variables_are_free(self) -> Self:
        for name in RESERVED_VARIABLES:
            if name in self.template_variables:
                raise WrongKey(
                    "template_variables", name, problem="each request sets it; remove it"
                )
        return self
