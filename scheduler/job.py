"""The scheduler's own, mutable record of a request."""

import dataclasses
import hashlib
import operator
from array import array
from typing import Any, Self

from pagejax.scheduler.cache.spans import Span
from pagejax.scheduler.policy import Standing
from pagejax.scheduler.request import Request

Order = tuple[Any, int]  # the policy's key, then the arrival counter
by_order = operator.attrgetter("order")
_NO_STOPS: frozenset[int] = frozenset()  # shared, because each empty set costs 216 bytes


@dataclasses.dataclass(slots=True, eq=False)
class Clock:
    """A count of steps. Every request that follows it gains a token when it ticks."""

    now: int = 0


STOPPED = Clock()


@dataclasses.dataclass(slots=True, eq=False)
class Table:
    """One span's pages of one admission."""

    span: Span
    pages: list[int]  # only grows
    first: int  # the request holds those from here on


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """A request from `add` to its end.

    While it runs, num_settled_pages * page_size <= num_scheduled <= num_tokens <= max_len.
    """

    request_id: str
    order: Order
    tier: Any
    is_backlog: bool = False  # it has waited in a long queue of its tenant's (S9)
    pin: int | None  # a strict `dp_rank`
    wish: int | None  # a relaxed one
    stop_token_ids: frozenset[int]
    salt: str | None
    adapter: str | None
    adapter_version: int = 0  # that `page_keys` are for
    skips_cache: bool
    tokens: "array[int]"  # the prompt and the committed tokens, bar those that `Decodes` has in its log
    max_len: int
    page_keys: list[bytes] = dataclasses.field(default_factory=list)
    ended: bool = False
    clock: Clock = STOPPED  # its rank's, while it is among the `Decodes`
    _num_tokens: int  # this and the next are counted from the clock
    _num_scheduled: int = 0

    # The rest describes the latest admission. It outlives a preemption, for the step still in flight.
    rank: int | None = None
    slot: int | None = None  # None unless running
    tables: list[Table] = dataclasses.field(default_factory=list)
    num_covered: int = 0  # its pages need no look while it has no more tokens than this
    num_settled_pages: int = 0  # leading pages that came from the prefix cache or were offered to it
    num_owned_parts: int = 0  # of the pages that no request ahead in the order holds too
    state: int | None = None  # the row of recurrent state that its latest step writes
    snapshot: int | None = None  # the row of its latest snapshot
    pauses: tuple[int, ...] = ()  # positions at which its prefill leaves a snapshot
    publishes: bool = False
    is_decoding: bool = False
    decodes_since: int = 0  # its first step among the `Decodes`
    is_new: bool = False  # admitted, and in no plan yet

    @classmethod
    def of(cls, request: Request, standing: Standing, counter: int) -> Self:
        is_strict = request.dp_relax is not None and not request.dp_relax
        stops, num_prompt = request.stop_token_ids, len(request.prompt_token_ids)
        return cls(
            request_id=request.request_id,
            order=(standing.key, counter),
            tier=standing.tier,
            pin=request.dp_rank if is_strict else None,
            wish=None if is_strict else request.dp_rank,
            stop_token_ids=_NO_STOPS if stops is None or len(stops) == 0 else frozenset(map(int, stops)),
            salt=request.cache_salt,
            adapter=request.adapter,
            skips_cache=request.skip_reading_prefix_cache,
            tokens=array("i", request.prompt_token_ids),
            _num_tokens=num_prompt,
            max_len=num_prompt + int(request.max_tokens),
        )

    @property
    def num_tokens(self) -> int:
        """Also counts tokens in flight, whose values are not known yet."""
        return self._num_tokens + self.clock.now

    @num_tokens.setter
    def num_tokens(self, count: int) -> None:
        self._num_tokens = count - self.clock.now

    @property
    def num_scheduled(self) -> int:
        """Tokens that are cached or part of some plan."""
        return self._num_scheduled + self.clock.now

    @num_scheduled.setter
    def num_scheduled(self, count: int) -> None:
        self._num_scheduled = count - self.clock.now

    def follow(self, clock: Clock) -> None:
        self.clock, self.num_tokens, self.num_scheduled = clock, self.num_tokens, self.num_scheduled

    def next_chunk_end(self) -> int:
        """How far its prefill may go in one step."""
        return next((pause for pause in self.pauses if pause > self.num_scheduled), self.num_tokens)

    def use_version(self, version: int) -> None:
        """Only while it waits: a step in flight publishes under the keys of the adapter that it ran (A4)."""
        if version != self.adapter_version:
            self.adapter_version, self.page_keys = version, []

    def keys(self, page_size: int) -> list[bytes]:
        """The prefix-cache key of each full page: a chain of salt, adapter and all tokens to its end (S7)."""
        keys, tokens = self.page_keys, self.tokens
        for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
            # The root uses another hash function, so that no salt can stand in for a run of tokens.
            parent = keys[-1] if keys else hashlib.blake2s(self._root()).digest()
            keys.append(hashlib.sha256(parent + tokens[start : start + page_size].tobytes()).digest())
        return keys

    def _root(self) -> bytes:
        return ascii((self.salt, self.adapter, self.adapter_version)).encode()
