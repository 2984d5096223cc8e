"""What a caller asks the scheduler to run."""

import dataclasses
from collections.abc import Collection, Sequence

from pagejax.errors import check_bool, check_int, refuse
from pagejax.scheduler.checks import check_number, check_token_ids


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate: `Request("a", prompt_token_ids=[1, 2, 3], max_tokens=8)`.

    Attributes:
      request_id: Unique among unfinished requests.
      prompt_token_ids: At least one token.
      max_tokens: How many tokens to sample. 0 computes the prompt and samples nothing.
      priority: Lower is more urgent.
      stop_token_ids: Committing one of these ends the request.
      arrival_time: Seconds on any clock. The scheduler never reads one itself.
      deadline: A time on the same clock, for the `deadline` policy.
      cache_salt: Only requests with equal salts share pages.
      dp_rank: The data-parallel rank to run on.
      dp_relax: False makes `dp_rank` strict. True or None leaves it a wish.
      skip_reading_prefix_cache: Compute every prompt token, as prompt logprobs need.
      tenant: Whose share it uses, under the `fair` policy. Requests without one are one tenant together.
      adapter: The name of its LoRA adapter. Only requests with equal adapters share pages.
    """

    request_id: str
    prompt_token_ids: Sequence[int]
    max_tokens: int = 16
    priority: int = 0
    _: dataclasses.KW_ONLY
    stop_token_ids: Collection[int] | None = ()
    arrival_time: float = 0.0
    deadline: float | None = None
    cache_salt: str | None = None
    dp_rank: int | None = None
    dp_relax: bool | None = True
    skip_reading_prefix_cache: bool = False
    tenant: str | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.request_id, str):
            refuse("request_id", "a string", self.request_id)
        check_token_ids("prompt_token_ids", self.prompt_token_ids)
        if len(self.prompt_token_ids) == 0:
            raise ValueError("prompt_token_ids is empty: a prompt needs at least one token")
        check_int("max_tokens", self.max_tokens, low=0)
        check_int("priority", self.priority)
        check_number("arrival_time", self.arrival_time)
        check_bool("skip_reading_prefix_cache", self.skip_reading_prefix_cache)
        if self.stop_token_ids is not None:
            check_token_ids("stop_token_ids", self.stop_token_ids)
        if self.deadline is not None:
            check_number("deadline", self.deadline)
        for field in ("cache_salt", "tenant", "adapter"):
            if not isinstance(getattr(self, field), str | None):
                refuse(field, "a string", getattr(self, field))
        if self.dp_rank is not None:
            check_int("dp_rank", self.dp_rank, low=0)
        if self.dp_relax is not None:
            check_bool("dp_relax", self.dp_relax)
