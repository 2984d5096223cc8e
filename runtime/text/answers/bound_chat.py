"""A rendered chat meets its sampling parameters: what the engine gets, and how its text is then read."""

import dataclasses
from typing import Literal

from pagejax.errors import refuse
from pagejax.runtime.text.answers.events import CallDelta, Event, Reasoning
from pagejax.runtime.text.answers.formats import ThoughtFormat
from pagejax.runtime.text.answers.lark import split_markers
from pagejax.runtime.text.answers.reader import AnswerReader
from pagejax.runtime.text.answers.thinking import ThoughtTracker
from pagejax.runtime.text.answers.tool_use import ToolUse
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.messages import ChatPrompt, Thought
from pagejax.runtime.values.outputs import CompletionOutput, ToolCall
from pagejax.runtime.values.sampling_params import SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparedChat:
    text: str
    token_ids: list[int]
    tokenizer: Tokenizer
    tool_use: ToolUse
    thought: ThoughtFormat
    thought_start: Literal["inside", "offered", "over"]
    is_continued: bool
    splits: bool  # the reasoning from the text
    skips_thought: bool

    def bind(self, params: SamplingParams) -> "BoundChat":
        if not isinstance(params, SamplingParams):
            refuse("params", "a SamplingParams", params)
        form, tool_use, marker_ids = self.thought, self.tool_use, self.tokenizer.marker_ids
        if self.skips_thought and self.thought_start != "over":  # some templates have no switch for it
            params = dataclasses.replace(params, thinking_token_budget=0)
        # Where a thought would land in the text, a client that asked for JSON or a call expects only that.
        is_bound_at_once = (params.structured_outputs or tool_use.is_forced) and not self.splits
        thinks = not is_bound_at_once or bool(params.thinking_token_budget)
        lead = form.leads[0] if form.leads and not self.is_continued else ""
        constrained = tool_use.constrain(params, marker_ids, lead)
        if not thinks:
            constrained = dataclasses.replace(constrained, thinking_token_budget=None)
        own_lead = "" if tool_use.format and constrained.structured_outputs else lead
        thought = Thought(form.opener, form.closer, self.thought_start, own_lead) if thinks else None

        markup = [form.opener, form.closer, *form.leads] if self.splits or tool_use.format else []
        if calls := tool_use.format:
            extra = (calls.head_pattern or "").replace("\\", "")
            markup += [calls.before, calls.head, calls.pair, calls.tail, calls.after, extra]
        shown = (piece for piece in split_markers(" ".join(markup), marker_ids) if isinstance(piece, int))
        return BoundChat(self, ChatPrompt(self.text, self.token_ids, thought, frozenset(shown)), constrained)


@dataclasses.dataclass(frozen=True)
class BoundChat:
    chat: PreparedChat
    prompt: ChatPrompt
    params: SamplingParams

    @property
    def may_call(self) -> bool:
        return self.chat.tool_use.format is not None

    def read_whole(self, sample: CompletionOutput) -> None:
        """Sets the sample's content, reasoning and calls from its text."""
        content = reasoning = ""
        calls: list[ToolCall] = []
        for event in Reading(self).advance(sample):
            match event:
                case Reasoning():
                    reasoning += event.text
                case CallDelta(name=None):
                    calls[-1].arguments += event.arguments
                case CallDelta(name=str(name)):
                    calls.append(ToolCall(name, event.arguments))
                case str():
                    content += event
        sample.content, sample.reasoning = content, reasoning or None
        sample.tool_calls = calls if self.may_call else None


class Reading:
    """Follows one sample as it grows."""

    def __init__(self, bound: BoundChat) -> None:
        chat, thought = bound.chat, bound.prompt.thought
        self._reader = AnswerReader(
            chat.thought if thought else None,
            chat.tool_use.format,
            chat.tool_use.schemas,
            splits=chat.splits,
            starts_inside=chat.thought_start == "inside",
            parallel=chat.tool_use.parallel,
        )
        self._tracker = ThoughtTracker(thought) if thought and chat.splits else None
        self._token_bytes = chat.tokenizer.token_bytes
        self._num_characters = self._num_tokens = 0

    @property
    def has_calls(self) -> bool:
        return self._reader.has_calls

    @property
    def num_reasoning_tokens(self) -> int:
        return self._tracker.num_tokens if self._tracker else 0

    def advance(self, sample: CompletionOutput) -> list[Event]:
        """The events in what the sample has gained since the last call."""
        if self._tracker:
            for token in sample.token_ids[self._num_tokens :]:
                self._tracker.add(self._token_bytes(token))
        text = sample.text[self._num_characters :]
        self._num_characters, self._num_tokens = len(sample.text), len(sample.token_ids)
        return self._reader.feed(text, final=sample.finish_reason is not None)
