"""What every route needs to know of the model and the server's options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.text.chat import ChatFormat
from pagejax.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine


def sampling_defaults(engine: Engine, options: ServerOptions) -> dict[str, Any]:
    """Raises a ValueError for a field of generation_config.json that is bad or cannot be applied."""
    try:
        return dict(engine.generation_defaults) if options.generation_config == "auto" else {}
    except ValueError as error:
        raise ValueError(
            f"{error} Change the field, or serve with --generation_config=vllm, which applies no sampling "
            "defaults. (A model that has no such file gives these fields in config.json.)"
        ) from None


class ServedModel:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine, self.options = engine, options
        self.name = options.model_names[0]
        self.defaults = sampling_defaults(engine, options)
        self._default_max_tokens: int | None = self.defaults.pop("max_tokens", None)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.options.model_names:
            message = f"The model {name!r:.200} does not exist. This server has {self.name!r}."
            raise ApiError(404, message, "model")

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.engine.tokenizer is None:
            message = f"{field} needs a tokenizer, and the server runs with --skip_tokenizer_init."
            raise InvalidRequestError(message, field)
        return self.engine.tokenizer

    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer_for("messages"), self.name, self.options.tool_call_parser)

    def default_max_tokens(self, prompt_len: int, min_tokens: int, fallback: int | None) -> int | None:
        """The limit of a request that gives none. None is the end of the context."""
        limit = max(self._default_max_tokens or fallback or self.engine.max_model_len, min_tokens)
        return limit if prompt_len + limit < self.engine.max_model_len else None
