"""The immutable values that the scheduler hands out."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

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
    """

    scheduled: tuple[ScheduledItem, ...] = ()
    preempted: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    page_saves: tuple[tuple[int, int], ...] = ()
    page_loads: tuple[tuple[int, int], ...] = ()
    new_parts: tuple[PartIds, ...] = ()
    state_moves: tuple[StateMove, ...] = ()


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
