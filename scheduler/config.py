"""The scheduler's sizes and policy."""

import dataclasses
from collections.abc import Callable, Mapping

from pagejax.errors import check_bool, check_int, refuse
from pagejax.scheduler.checks import check_number, check_tenant_weights
from pagejax.scheduler.request import Request

POLICIES = ("priority", "fcfs", "aging", "deadline", "fair")
POLICY_OPTIONS = {"aging_seconds": "aging", "default_deadline_seconds": "deadline", "tenant_weights": "fair"}
"""The options that only one policy reads."""


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class SchedulerConfig:
    """`SchedulerConfig(num_pages=64, policy="aging")`. Sizes are per rank, except `num_host_pages`.

    Attributes:
      num_pages: Pages of KV cache. Requests may use all of them.
      page_size: Tokens in a page.
      max_num_seqs: Requests that run at once.
      max_num_batched_tokens: Tokens in one step.
      policy: One of `POLICIES`, or a pure function from a request to its sort key: a number, a string or a
        tuple of those. Lower keys go first.
      headroom_pages: Pages that a request at the end of the order must leave to each running one.
      enable_prefix_caching: Whether requests share the pages of a common prefix.
      aging_seconds: Under `aging`, the wait that is worth one level of priority.
      default_deadline_seconds: Under `deadline`, the time allowed to a request that has no deadline.
      max_background_prefill_tokens: Prefill tokens per step for requests less urgent than one that decodes
        on any rank, and under `fair` for a tenant's backlog. None means an eighth of
        `max_num_batched_tokens`, and at least 32.
      num_host_pages: Pages of host memory, shared by all ranks, that keep what the prefix cache evicts.
      windows: A page is made of equal parts, each for some of the model's layers. For each part, the tokens
        that its layers see, or None for all. What falls behind a window is free to serve as any other part.
      num_states: Rows of recurrent state, for a model that has it. Each of `max_num_seqs` needs one, and with
        the prefix cache a second, for its latest snapshot. Rows that no request holds keep older snapshots.
      tenant_weights: Under `fair`, each tenant's weight. One that is not named has 1.
      max_inter_token_ms: While a request decodes, prefills get only the tokens that keep a step this short,
        going by the router's `step_cost`.
      max_prefill_hold_steps: Steps in a row for which new requests may be held, so that the ranks prefill
        together. 0 holds nothing.
      max_loras: Adapter slots: how many different adapters run at once. 0 refuses requests that have one.
    """

    num_pages: int
    page_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    policy: str | Callable[[Request], object] = "priority"
    headroom_pages: int = 2
    enable_prefix_caching: bool = True
    aging_seconds: float = 10.0
    default_deadline_seconds: float = 60.0
    max_background_prefill_tokens: int | None = None
    num_host_pages: int = 0
    windows: tuple[int | None, ...] = (None,)
    num_states: int = 0
    tenant_weights: Mapping[str, float] | None = dataclasses.field(default=None, hash=False)
    max_inter_token_ms: float | None = None
    max_prefill_hold_steps: int = 0
    max_loras: int = 0

    def __post_init__(self) -> None:
        for field in ("num_pages", "page_size", "max_num_seqs", "max_num_batched_tokens"):
            check_int(field, getattr(self, field), low=1)
        for field in (
            "headroom_pages",
            "num_host_pages",
            "num_states",
            "max_prefill_hold_steps",
            "max_loras",
        ):
            check_int(field, getattr(self, field), low=0)
        for field in ("aging_seconds", "default_deadline_seconds"):
            check_number(field, getattr(self, field), low=0)
        check_bool("enable_prefix_caching", self.enable_prefix_caching)
        if self.max_background_prefill_tokens is not None:
            check_int("max_background_prefill_tokens", self.max_background_prefill_tokens, low=1)
        if not callable(self.policy) and self.policy not in POLICIES:
            refuse("policy", f"one of {', '.join(POLICIES)} or a key function", self.policy)
        if self.max_num_seqs > self.max_num_batched_tokens:
            raise ValueError(
                f"max_num_seqs ({self.max_num_seqs}) exceeds max_num_batched_tokens "
                f"({self.max_num_batched_tokens}), but every running request gets a token in every step: "
                "lower the first or raise the second"
            )
        if self.num_host_pages and not self.enable_prefix_caching:
            raise ValueError("num_host_pages extends the prefix cache: set it to 0 or enable_prefix_caching")
        if self.max_inter_token_ms is not None:
            check_number("max_inter_token_ms", self.max_inter_token_ms, low=0.001)
        if self.tenant_weights is not None:
            check_tenant_weights(self.tenant_weights)
            if self.policy != "fair":
                raise ValueError("tenant_weights has no effect unless the policy is fair")
        self._check_caches()

    def _check_caches(self) -> None:
        if not isinstance(self.windows, tuple) or not self.windows:
            refuse("windows", "a tuple with a window or None for each part of a page", self.windows)
        for window in self.windows:
            if window is not None:
                check_int("windows", window, low=1)
        if 0 < self.num_states < (least := self.max_num_seqs * (1 + self.enable_prefix_caching)):
            raise ValueError(
                f"num_states is {self.num_states}, but {self.max_num_seqs} running requests need {least}: "
                "a state each, and with the prefix cache a snapshot too. Raise it or lower max_num_seqs"
            )

    @property
    def num_parts(self) -> int:
        """Of the whole pool. The ids in a plan are below this."""
        return self.num_pages * len(self.windows)

    def pages_for(self, num_tokens: int) -> int:
        """The number of pages that hold `num_tokens`."""
        return -(-num_tokens // self.page_size)
