"""The immutable values that the scheduler hands out."""

import dataclasses
import functools
import operator
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

from pagejax.scheduler.cache.page_ids import PageIds

NO_PAGE = -1
"""In the place of a page that was behind its window when the request entered."""


class ScheduledItem(NamedTuple):
    """One request's share of a step: its tokens `start` to `start + num_tokens`.

    Attributes:
      request_id: Whose tokens these are.
      start: Tokens whose KV is in `pages` before the step.
      num_tokens: Tokens that the step computes.
      pages: Its page ids. Later plans only add to them while the request stays running. With several
        `windows` these are the ids of each page's first part, and the plan's `new_parts` has the others.
      num_samples: How many of the last positions sample: 0 in mid-prefill, else 1 plus the granted drafts.
      slot: Below `max_num_seqs`, unique on the rank, and stable while the request stays running.
      admitted: True in the first plan after each admission. `start` is then the number of cached tokens.
    """

    request_id: str
    start: int
    num_tokens: int
    pages: Sequence[int]
    num_samples: int
    slot: int
    admitted: bool


class Decode(NamedTuple):
    """What stays the same from step to step while a request decodes."""

    request_id: str
    order: Any
    pages: list[int]  # only grows, and may be ahead of this step
    min_pages: int  # rejected drafts leave pages beyond its tokens


class DecodeBatch(NamedTuple):
    """The requests that compute one token in a step and sample the next, as arrays that steps share.

    The request in `slot` computes its token `time + offsets[slot]`.
    """

    by_slot: Mapping[int, Decode] = {}
    slots: "array[int]" = array("q")
    offsets: "array[int]" = array("q")
    time: int = 0
    page_size: int = 1
    num_context_tokens: int = 0  # of all together, with the tokens of this step

    def items(self) -> Iterator[tuple[Any, ScheduledItem]]:
        """Each as an item, behind its place in the order."""
        by_slot, _, offsets, time, page_size, _ = self
        new = tuple.__new__  # twice as fast as calling the class
        for slot, (request_id, order, pages, min_pages) in by_slot.items():
            start = time + offsets[slot]
            own = PageIds(pages, max(min_pages, start // page_size + 1))
            yield order, new(ScheduledItem, (request_id, start, 1, own, 1, slot, False))


class ScheduledItems(Sequence[ScheduledItem]):
    """A plan's items in the policy's order. It reads and compares like a tuple, which it builds on first use.

    A caller that minds the cost of an item for each request reads the two halves instead.

    Attributes:
      decodes: The plain decodes.
      chunks: The items of all other requests, in order: prefills, and decodes that verify drafts.
    """

    def __init__(self, decodes: DecodeBatch, chunks: Mapping[Any, ScheduledItem]) -> None:
        """`chunks` maps places in the order to items."""
        self.decodes, self.chunks, self._chunks = decodes, tuple(chunks.values()), chunks

    @functools.cached_property
    def _items(self) -> tuple[ScheduledItem, ...]:
        pairs = sorted([*self.decodes.items(), *self._chunks.items()], key=operator.itemgetter(0))
        return tuple(map(operator.itemgetter(1), pairs))

    def __len__(self) -> int:
        return len(self.decodes.slots) + len(self.chunks)

    @overload
    def __getitem__(self, index: int) -> ScheduledItem: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[ScheduledItem, ...]: ...

    def __getitem__(self, index: int | slice) -> ScheduledItem | tuple[ScheduledItem, ...]:
        return self._items[index]

    def __iter__(self) -> Iterator[ScheduledItem]:
        return iter(self._items)

    def __add__(self, other: Sequence[ScheduledItem]) -> tuple[ScheduledItem, ...]:
        return (*self, *other)

    def __radd__(self, other: Sequence[ScheduledItem]) -> tuple[ScheduledItem, ...]:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        return self._items == tuple(other) if isinstance(other, ScheduledItems | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


EventKind = Literal["placed", "admitted", "resumed", "preempted", "charged", "limited", "held"]


class Event(NamedTuple):
    """A decision and why it was taken, such as "evicted for request b, which needed 1 page"."""

    kind: EventKind
    request_id: str
    reason: str


class PartIds(NamedTuple):
    """From this step on, `ids` are the parts from `first_part` on of one page of the request in `slot`."""

    slot: int
    page_index: int
    first_part: int
    ids: tuple[int, ...]


class StateMove(NamedTuple):
    """In this step the request in `slot` reads its state from row `source`, or zeros for None, and writes it
    to row `target`. Until its next move it updates that row in place.
    """

    slot: int
    source: int | None
    target: int


class AdapterUse(NamedTuple):
    """From this step on, the request in `slot` reads `adapter` from `adapter_slot`, which nobody else
    reads another adapter from. Both are None for the base model.
    """

    slot: int
    adapter: str | None
    adapter_slot: int | None


class StepPlan(NamedTuple):
    """What one rank does in one step. Before the step, perform all ranks' saves, then all ranks' loads.

    Attributes:
      scheduled: One item for each running request, in the policy's order.
      preempted: Ids of the requests that lost their pages and slot.
      events: The decisions behind this plan.
      page_saves: `(page, host_slot)` copies from the device to the host tier.
      page_loads: `(host_slot, page)` copies from the host tier to the device.
      new_parts: Entries for the page tables beyond the first, with several `windows`. Copies then move parts.
      state_moves: The requests that change their row of recurrent state.
      adapters: With `max_loras`, one entry for each admitted request.
    """

    scheduled: ScheduledItems = ScheduledItems(DecodeBatch(), {})
    preempted: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    page_saves: tuple[tuple[int, int], ...] = ()
    page_loads: tuple[tuple[int, int], ...] = ()
    new_parts: tuple[PartIds, ...] = ()
    state_moves: tuple[StateMove, ...] = ()
    adapters: tuple[AdapterUse, ...] = ()


@dataclasses.dataclass(frozen=True, slots=True)
class RankStats:
    """One rank's occupancy. Free, cached and held pages add up to `num_pages`; parts are rounded."""

    num_running: int
    num_free_pages: int
    num_cached_pages: int
    num_held_pages: int


@dataclasses.dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The length of the shared queue, preempted requests included, and each rank's occupancy."""

    num_waiting: int
    ranks: tuple[RankStats, ...]
