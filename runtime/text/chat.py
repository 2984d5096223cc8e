"""The one way through for a chat, whether it comes from `LLM`, the command line or a wire protocol.

Chat -> ChatFormat.prepare -> PreparedChat.bind -> BoundChat: a request for the engine, and its `Reading`
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from pagejax.errors import ContextLengthError, InvalidRequestError, check_bool, refuse
from pagejax.runtime.text import conversation
from pagejax.runtime.text.answers.bound_chat import PreparedChat
from pagejax.runtime.text.answers.formats import THINK, THOUGHT_FORMATS, TOOL_FORMATS, find_format
from pagejax.runtime.text.answers.tool_use import ToolUse
from pagejax.runtime.text.chat_settings import ChatSettings
from pagejax.runtime.text.conversation import Json
from pagejax.runtime.text.tokenizer import Tokenizer, Truncation

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_CALLS_WITHOUT_CONTENT = re.compile(
    r"'assistant' and message\['content'\] is none.*\+ tool\['function'\]\['arguments'\]", re.DOTALL
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation and what it asks of the next turn, in plain dicts of OpenAI's shapes."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    documents: Sequence[Json] = ()
    reasoning_effort: str | None = None
    verbosity: str | None = None
    splits_reasoning: bool = False  # even with no reasoning parser
    add_generation_prompt: bool | None = None  # None: unless continue_final_message
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    add_special_tokens: bool = False  # the template writes them
    truncation: Truncation | None = None

    def __post_init__(self) -> None:
        for name in ("parallel_tool_calls", "add_generation_prompt", "continue_final_message"):
            check_bool(name, getattr(self, name) or False)
        if not isinstance(self.chat_template_kwargs or {}, Mapping):
            refuse("chat_template_kwargs", "a dict", self.chat_template_kwargs)
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            refuse("reasoning_effort", f"one of {', '.join(REASONING_EFFORTS)}", self.reasoning_effort)
        if self.add_generation_prompt and self.continue_final_message:
            message = "Give add_generation_prompt or continue_final_message, not both."
            raise InvalidRequestError(message, "continue_final_message")

    @property
    def starts_a_turn(self) -> bool:
        return self.add_generation_prompt in (None, True) and not self.continue_final_message


def check_num_pieces(messages: object, max_tokens: int | None, field: str = "messages") -> None:
    """Each turn, text part and call counts as a token at least. Reading 100,000 of them takes seconds."""
    if max_tokens is None or not isinstance(messages, list | tuple):
        return
    count = len(messages)
    if count <= max_tokens:
        count = sum(map(_num_pieces, messages))
    if count > max_tokens:
        raise ContextLengthError.over(max_tokens, f"{field} has {count} turns, parts or calls", field)


def _num_pieces(message: object) -> int:
    lists = map(message.get, ("content", "tool_calls")) if isinstance(message, Mapping) else ()
    return sum(len(each) for each in lists if isinstance(each, list | tuple)) or 1


class ChatFormat:
    """How one model reads conversations and writes answers. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, model_name: str, settings: ChatSettings | None = None) -> None:
        self._tokenizer, self._model_name = tokenizer, model_name
        self._settings = settings = settings or ChatSettings()
        self.template = settings.chat_template or tokenizer.chat_template or ""
        self.tool_format = find_format(TOOL_FORMATS, settings.tool_call_parser, self.template)
        self.thought_format = find_format(THOUGHT_FORMATS, settings.reasoning_parser or "auto", self.template)

    def prepare(self, chat: Chat, max_tokens: int | None) -> PreparedChat:
        """Raises InvalidRequestError for a chat that is malformed, or longer than `max_tokens`."""
        check_num_pieces(chat.messages, max_tokens)
        tool_use = ToolUse(self.tool_format, chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        text = self._render(chat, may_call=bool(tool_use.functions))
        if chat.truncation:
            token_ids = self._tokenizer.encode_part(text, chat.add_special_tokens, chat.truncation)
        else:
            token_ids = self._tokenizer.encode(text, chat.add_special_tokens, max_tokens=max_tokens)
        # Even where the template shows no thought, an answer that starts with <think> has one.
        thought = self.thought_format or THINK
        return PreparedChat(
            text=text,
            token_ids=token_ids,
            tokenizer=self._tokenizer,
            tool_use=tool_use,
            thought=thought,
            thought_start=self._thought_start(chat, text),
            is_continued=chat.continue_final_message,
            splits=chat.splits_reasoning or bool(self._settings.reasoning_parser or thought.leads),
            skips_thought=chat.reasoning_effort == "none",
        )

    def _render(self, chat: Chat, may_call: bool) -> str:
        settings, template = self._settings, self.template
        turns = conversation.template_messages(chat.messages, template, settings.chat_template_content_format)
        tools = [conversation.template_tool(tool, template) for tool in chat.tools]
        if "message['function_calls']" in template and "tool_calls" not in template:
            turns = conversation.with_functions_as_text(turns, tools)
        elif tools and not re.search(r"\btools\b", template):
            if shown := find_format(TOOL_FORMATS, "auto", template):  # it writes calls, but lists no tools
                turns = conversation.with_tools_described(turns, tools, shown)
            elif may_call:
                message = f"The chat template of {self._model_name} takes no tools. Leave tools out."
                raise InvalidRequestError(message, "tools")
        if _CALLS_WITHOUT_CONTENT.search(template) and (shown := find_format(TOOL_FORMATS, "auto", template)):
            turns = conversation.with_calls_as_text(turns, shown)
        if self.tool_format and self.tool_format.call_id:
            conversation.renumber_calls(turns, self.tool_format.call_id)
        variables = dict(settings.default_chat_template_kwargs)
        if effort := chat.reasoning_effort:  # under each name that templates have for it
            thinks = effort != "none"
            variables |= {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        if chat.verbosity:
            variables["verbosity"] = chat.verbosity
        if chat.documents:
            if not re.search(r"\bdocuments\b", template):
                message = (
                    f"The chat template of {self._model_name} takes no documents. Put them in a message."
                )
                raise InvalidRequestError(message, "documents")
            variables["documents"] = chat.documents
        return self._tokenizer.render_chat(
            turns,
            add_generation_prompt=chat.starts_a_turn,
            continue_final_message=chat.continue_final_message,
            tools=tools or None,
            chat_template_kwargs={**variables, **(chat.chat_template_kwargs or {})},
            chat_template=settings.chat_template,
        )

    def _thought_start(self, chat: Chat, text: str) -> Literal["inside", "offered", "over"]:
        thought, end = self.thought_format or THINK, text[-200:].rstrip()
        if chat.continue_final_message:
            begun = "".join(conversation.text_parts(chat.messages[-1].get("content") or ""))
            is_open = begun.lstrip().startswith(thought.opener) and thought.closer not in begun
            return "inside" if is_open else "over"
        if end.endswith(thought.opener):
            return "inside"
        is_closed = end.endswith(thought.closer) and not thought.leads
        return "over" if is_closed or self.thought_format is None else "offered"
