"""The scheduler's own, mutable record of a request."""

import hashlib
import operator
from array import array
from typing import Any

from pagejax.scheduler.policy import Standing
from pagejax.scheduler.request import Request

Order = tuple[Any, int]  # the policy's key, then the arrival counter
by_order = operator.attrgetter("order")


class Job:
    """A request from `add` to its end.

    While it runs, num_settled_pages * page_size <= num_scheduled <= num_tokens <= max_len.
    """

    def __init__(self, request: Request, standing: Standing, counter: int) -> None:
        self.request_id = request.request_id
        self.order: Order = (standing.key, counter)
        self.tier = standing.tier
        is_strict = request.dp_relax is not None and not request.dp_relax
        self.pin = request.dp_rank if is_strict else None
        self.wish = None if is_strict else request.dp_rank
        self.stop_token_ids = frozenset(() if request.stop_token_ids is None else request.stop_token_ids)
        self.skips_cache = request.skip_reading_prefix_cache
        self.salt = request.cache_salt

        self.tokens = array("i", request.prompt_token_ids)  # the prompt and every committed token
        self.num_tokens = len(self.tokens)  # also counts tokens in flight, whose values are not known yet
        self.max_len = len(self.tokens) + int(request.max_tokens)
        self.page_keys: list[bytes] = []
        self.ended = False

        # The rest describes the latest admission. It outlives a preemption, for the step still in flight.
        self.rank: int | None = None
        self.slot: int | None = None  # None unless running
        self.pages: tuple[int, ...] = ()
        self.num_scheduled = 0  # tokens that are cached or part of some plan
        self.num_settled_pages = 0  # leading pages that came from the prefix cache or were offered to it
        self.num_owned_pages = 0  # pages that no request ahead in the order holds too
        self.publishes = False
        self.is_decoding = False
        self.is_new = False  # admitted, and in no plan yet

    def keys(self, page_size: int) -> list[bytes]:
        """The prefix-cache key of each full page. Each chains the salt and all tokens up to its end (S7)."""
        keys, tokens = self.page_keys, self.tokens
        for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
            # The root uses another hash function, so that no salt can stand in for a run of tokens.
            parent = keys[-1] if keys else hashlib.blake2s(ascii(self.salt).encode()).digest()
            keys.append(hashlib.sha256(parent + tokens[start : start + page_size].tobytes()).digest())
        return keys
