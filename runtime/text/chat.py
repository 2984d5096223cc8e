"""The one way through for a chat, whether it comes from `LLM`, the command line or a wire protocol.

Chat -> ChatFormat.prepare -> PreparedChat: a prompt for the engine, and a reader of the engine's text
"""

import dataclasses
from collections.abc import Mapping, Sequence

from pagejax.errors import ContextLengthError, InvalidRequestError, check_bool, refuse
from pagejax.runtime.text.conversation import Json, template_messages, template_tool
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.text.tool_calls import TOOL_FORMATS, CallDelta, ToolCallParser, detect_tool_format
from pagejax.runtime.text.tool_use import ToolUse
from pagejax.runtime.values.outputs import ToolCall
from pagejax.runtime.values.sampling_params import SamplingParams

Event = str | CallDelta
"""A piece of an answer: text for the user, or part of a tool call."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation and what it asks of the next turn, in plain dicts of OpenAI's shapes."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # None: unless continue_final_message
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    add_special_tokens: bool = False  # the template writes them

    def __post_init__(self) -> None:
        for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
            check_bool(name, getattr(self, name) or False)
        if not isinstance(self.chat_template_kwargs or {}, Mapping):
            refuse("chat_template_kwargs", "a dict", self.chat_template_kwargs)

    @property
    def starts_a_turn(self) -> bool:
        return self.add_generation_prompt in (None, True) and not self.continue_final_message


class AnswerReader:
    """Turns the text of one sample into events as it grows. How the text is cut changes nothing."""

    def __init__(self, parser: ToolCallParser | None) -> None:
        self._parser = parser

    @property
    def has_calls(self) -> bool:
        return self._parser is not None and self._parser.num_calls > 0

    def feed(self, text: str, *, final: bool) -> list[Event]:
        return self._parser.feed(text, final=final) if self._parser else [text]


@dataclasses.dataclass(frozen=True)
class PreparedChat:
    text: str
    token_ids: list[int]
    tool_use: ToolUse

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """`params`, with the grammar that the tools need."""
        if not isinstance(params, SamplingParams):
            refuse("params", "a SamplingParams", params)
        return self.tool_use.constrain(params)

    def reader(self) -> AnswerReader:
        return AnswerReader(self.tool_use.parser())

    def calls_in(self, text: str) -> list[ToolCall] | None:
        """The calls in a whole answer. None if it cannot hold any that we could read."""
        if not self.tool_use.reads_calls:
            return None
        calls: list[ToolCall] = []
        for event in self.reader().feed(text, final=True):
            if isinstance(event, CallDelta):
                if event.name is not None:
                    calls.append(ToolCall(event.name, ""))
                calls[-1].arguments += event.arguments
        return calls


def check_num_pieces(messages: object, max_tokens: int | None) -> None:
    """Each turn, text part and call counts as a token at least. Reading 100,000 of them takes seconds."""
    if max_tokens is None or not isinstance(messages, list | tuple):
        return
    count = len(messages)
    if count <= max_tokens:
        count = sum(map(_num_pieces, messages))
    if count > max_tokens:
        raise ContextLengthError.over(max_tokens, f"messages has {count} turns, parts or calls", "messages")


def _num_pieces(message: object) -> int:
    lists = map(message.get, ("content", "tool_calls")) if isinstance(message, Mapping) else ()
    return sum(len(each) for each in lists if isinstance(each, list | tuple)) or 1


class ChatFormat:
    """How one model reads conversations and writes answers. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, model_name: str, tool_call_parser: str = "auto") -> None:
        self._tokenizer, self._model_name = tokenizer, model_name
        self._template = tokenizer.chat_template or ""
        self._tool_format = TOOL_FORMATS.get(tool_call_parser) or detect_tool_format(self._template)

    def prepare(self, chat: Chat, max_tokens: int | None) -> PreparedChat:
        """Raises InvalidRequestError for a chat that is malformed, or longer than `max_tokens`."""
        check_num_pieces(chat.messages, max_tokens)
        tool_use = ToolUse(
            self._tokenizer, self._tool_format, chat.tools, chat.tool_choice, chat.parallel_tool_calls
        )
        if tool_use.functions and not self._tokenizer.takes_tools:
            message = f"The chat template of {self._model_name} takes no tools. Leave tools out."
            raise InvalidRequestError(message, "tools")
        if chat.add_generation_prompt and chat.continue_final_message:
            message = "Give add_generation_prompt or continue_final_message, not both."
            raise InvalidRequestError(message, "continue_final_message")
        text = self._tokenizer.render_chat(
            template_messages(chat.messages, self._template),
            add_generation_prompt=chat.starts_a_turn,
            continue_final_message=chat.continue_final_message,
            tools=[template_tool(tool) for tool in chat.tools] or None,
            chat_template_kwargs=chat.chat_template_kwargs,
        )
        token_ids = self._tokenizer.encode(text, chat.add_special_tokens, max_tokens=max_tokens)
        return PreparedChat(text, token_ids, tool_use)
