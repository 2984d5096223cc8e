"""What whoever runs a model chooses for all of its chats. It imports little, so that `--help` is quick."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pagejax.errors import refuse
from pagejax.runtime.text.answers.formats import THOUGHT_FORMATS, TOOL_FORMATS, parser_names

CHOICES = {
    "tool_call_parser": parser_names(TOOL_FORMATS),
    "reasoning_parser": parser_names(THOUGHT_FORMATS),
    "chat_template_content_format": ("auto", "string", "openai"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatSettings:
    tool_call_parser: str = "auto"
    reasoning_parser: str | None = None
    chat_template: str | None = None  # in place of the tokenizer's
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if getattr(self, name) not in (None, *known):
                refuse(name, f"one of {', '.join(known)}", getattr(self, name))
