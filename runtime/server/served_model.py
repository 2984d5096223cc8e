"""What every route needs to know of the model and the server's options."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, Any

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.text.answers.bound_chat import BoundChat
from pagejax.runtime.text.chat import Chat, ChatFormat
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.generation_defaults import defaults_from_generation_config
from pagejax.runtime.values.sampling_params import SamplingParams

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine

_logger = logging.getLogger(__name__)


def sampling_defaults(engine: Engine, options: ServerOptions) -> dict[str, Any]:
    """Raises a ValueError for a field of generation_config.json that is bad or cannot be applied."""
    config = engine.generation_config if options.generation_config is None else options.generation_config
    overrides = options.override_generation_config
    if overrides.get("temperature"):  # which the file's do_sample would undo
        overrides = {"do_sample": True, **overrides}
    try:
        return defaults_from_generation_config(
            {**config, **overrides}, engine.max_model_len, engine.vocab_size
        )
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

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer_for("messages"), self.name, self.options.chat)

    def bind(self, chat: Chat, params: SamplingParams) -> BoundChat:
        prepared = self.chat_format.prepare(chat, self.engine.max_model_len)
        if prepared.tool_use.functions and not prepared.tool_use.format:
            raise InvalidRequestError(
                f"tools: the chat template of {self.name} shows no format for calls that this server knows. "
                "If the model writes one, name it with --tool_call_parser.",
                "tools",
            )
        return prepared.bind(params)

    def log_formats(self) -> None:
        if self.engine.tokenizer is None:
            return
        calls, thought = self.chat_format.tool_format, self.chat_format.thought_format
        if calls:
            _logger.info("Tool calls are read in the format %s.", calls.names[0])
        if thought and not thought.leads and not self.options.chat.reasoning_parser:
            _logger.info(
                "This model thinks, and /v1/chat/completions leaves its thoughts in `content`. "
                "--reasoning_parser=auto moves them to `reasoning`."
            )

    def default_max_tokens(self, prompt_len: int, min_tokens: int, fallback: int | None) -> int | None:
        """The limit of a request that gives none. None is the end of the context."""
        limit = max(self._default_max_tokens or fallback or self.engine.max_model_len, min_tokens)
        return limit if prompt_len + limit < self.engine.max_model_len else None
