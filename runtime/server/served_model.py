"""What every route needs to know of the model and the server's options."""

import functools
import logging

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.options import ServerOptions, sampling_defaults
from pagejax.runtime.text.answers.bound_chat import BoundChat
from pagejax.runtime.text.chat import Chat, ChatFormat
from pagejax.runtime.text.front import Front
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.sampling_params import SamplingParams

_logger = logging.getLogger(__name__)


class ServedModel:
    def __init__(self, front: Front, options: ServerOptions) -> None:
        self.facts, self.tokenizer, self.options = front.facts, front.tokenizer, options
        self.prepare_request = front.intake.prepare
        self.name = options.model_names[0]
        self.adapters = {each.lora_name: each for each in options.lora_modules}
        self.defaults = sampling_defaults(self.facts, options)
        self._default_max_tokens: int | None = self.defaults.pop("max_tokens", None)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.options.model_names and name not in self.adapters:
            others = ", and the adapters that /v1/models lists" * bool(self.adapters)
            message = f"The model {name!r:.200} does not exist. This server has {self.name!r}{others}."
            raise ApiError(404, message, "model")

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            message = f"{field} needs a tokenizer, and the server runs with --skip_tokenizer_init."
            raise InvalidRequestError(message, field)
        return self.tokenizer

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer_for("messages"), self.name, self.options.chat)

    def bind(self, chat: Chat, params: SamplingParams) -> BoundChat:
        prepared = self.chat_format.prepare(chat, self.facts.max_model_len)
        if prepared.tool_use.functions and not prepared.tool_use.format:
            raise InvalidRequestError(
                f"tools: the chat template of {self.name} shows no format for calls that this server knows. "
                "If the model writes one, name it with --tool_call_parser.",
                "tools",
            )
        return prepared.bind(params)

    def log_formats(self) -> None:
        if self.tokenizer is None:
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
        limit = max(self._default_max_tokens or fallback or self.facts.max_model_len, min_tokens)
        return limit if prompt_len + limit < self.facts.max_model_len else None
