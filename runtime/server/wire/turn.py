"""One answer as a row of blocks, of reasoning, text or a call: what Responses and Messages both send."""

import abc
import dataclasses
import uuid
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic_core import to_json

from pagejax.runtime.server.wire.generation import Generation, fields_renamed
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.text.answers.bound_chat import BoundChat, Reading
from pagejax.runtime.text.answers.events import CallDelta, Event
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput

Kind = Literal["reasoning", "text", "call"]


@dataclasses.dataclass
class Block:
    kind: Kind
    index: int
    name: str | None  # of a call's function
    text: str = ""  # or a call's arguments
    is_cut_off: bool = False
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:24])


class Turn(Generation):
    """A protocol calls `_submit`, and gives the events for the start, for each change, and for the end."""

    def _submit(self, bound: BoundChat, names: Mapping[str, str], shows_reasoning: bool = True) -> None:
        with fields_renamed({**names, "structured_outputs": "tools"} if bound.may_call else names):
            self.requests = [self._request(0, bound.prompt, bound.params)]
        self.blocks: list[Block] = []
        self._reading, self._shows_reasoning, self._has_started = Reading(bound), shows_reasoning, False

    @abc.abstractmethod
    def _started(self) -> list[Json]: ...

    @abc.abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _finish(self) -> Json:
        """The whole answer, once `blocks` is complete."""

    def whole(self) -> Json:
        self._advance()
        return self._finish()

    def events(self, output: RequestOutput) -> bytes:
        self.record(output)
        return self._encode(self._advance())

    @property
    def _sample(self) -> CompletionOutput:
        return self._outputs[0].outputs[0]

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (each["type"].encode(), to_json(each)) for each in events
        )

    def _advance(self) -> list[Json]:
        events, self._has_started = [] if self._has_started else self._started(), True
        for event in self._reading.advance(self._sample):
            kind, name, text = _parts(event)
            if kind == "reasoning" and not self._shows_reasoning:
                continue
            if name or not self.blocks or self.blocks[-1].kind != kind:
                events += self._closed(self.blocks[-1]) if self.blocks else []
                self.blocks.append(Block(kind, len(self.blocks), name))
                events += self._opened(self.blocks[-1])
            if text:
                self.blocks[-1].text += text
                events += self._grown(self.blocks[-1], text)
        if self._sample.finish_reason and self.blocks:
            self.blocks[-1].is_cut_off = self._sample.finish_reason == "length"
            events += self._closed(self.blocks[-1])
        return events


def _parts(event: Event) -> tuple[Kind, str | None, str]:
    if isinstance(event, CallDelta):
        return "call", event.name, event.arguments
    return ("text", None, event) if isinstance(event, str) else ("reasoning", None, event.text)
