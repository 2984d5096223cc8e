"""Requests to simulate or to send, described by their lengths and by what their prompts share."""

import dataclasses
import itertools
import math
import random
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from pagejax.errors import check_int
from pagejax.scheduler.checks import check_number


@dataclasses.dataclass(frozen=True, slots=True)
class Arrival:
    """One request of a workload.

    Attributes:
      time: Seconds from the start.
      prompt_tokens: The prompt's length.
      output_tokens: How many tokens it generates.
      priority: Lower is more urgent.
      deadline: Seconds allowed, from `time`.
      dp_rank: As in `Request`.
      dp_relax: As in `Request`.
      blocks: Ids for the prompt's first blocks of `block_size` tokens. Prompts share as many blocks as their
        ids have in common from the start, and nothing after those.
      block_size: Tokens in a block.
      tenant: As in `Request`.
      adapter: As in `Request`.
    """

    time: float
    prompt_tokens: int
    output_tokens: int
    priority: int = 0
    deadline: float | None = None
    dp_rank: int | None = None
    dp_relax: bool = True
    blocks: tuple[int, ...] = ()
    block_size: int = 512
    tenant: str | None = None
    adapter: str | None = None

    def prompt(self, index: int) -> Sequence[int]:
        """Token ids with the stated sharing, for the workload's request number `index`."""
        tokens = array("i")
        for block in self.blocks:
            tokens += array("i", [2 * block]) * min(self.block_size, self.prompt_tokens - len(tokens))
        return tokens + array("i", [2 * index + 1]) * (self.prompt_tokens - len(tokens))


@dataclasses.dataclass(frozen=True)
class Lengths:
    """A distribution of lengths: `N`, uniform `LOW:HIGH`, or `LOW:MEDIAN:HIGH`, a clipped log-normal."""

    low: int
    high: int
    median: int | None = None

    @classmethod
    def parse(cls, flag: str, text: str) -> "Lengths":
        numbers = [int(part) if part.isdecimal() else 0 for part in text.split(":")]
        if len(numbers) > 3 or numbers[0] < 1 or numbers != sorted(numbers):
            raise ValueError(f"--{flag} takes N, LOW:HIGH or LOW:MEDIAN:HIGH, from 1 up; got {text!r}.")
        return cls(numbers[0], numbers[-1], numbers[1] if len(numbers) == 3 else None)

    def draw(self, rng: random.Random) -> int:
        if self.median is None:
            return rng.randint(self.low, self.high)
        sigma = math.log(self.high / self.median) / 2.33  # HIGH is the 99th percentile
        return min(max(round(rng.lognormvariate(math.log(self.median), sigma)), self.low), self.high)


def parse_priority_mix(entries: Sequence[str]) -> dict[int, float]:
    try:
        mix = {int(priority): float(weight) for priority, weight in (e.split(":") for e in entries)}
    except ValueError:
        mix = {}
    if not mix or len(mix) < len(entries) or not all(0 < weight < math.inf for weight in mix.values()):
        raise ValueError(
            f"--priority_mix takes PRIORITY:WEIGHT pairs such as 0:1,5:9; got {','.join(entries)!r}."
        )
    return mix


def parse_name_mix(flag: str, entries: Sequence[str]) -> dict[str, float]:
    try:
        mix = {name.strip(): float(weight) for name, weight in (e.rsplit(":", 1) for e in entries)}
    except ValueError:
        mix = {}
    if not mix or len(mix) < len(entries) or not all(0 < weight < math.inf for weight in mix.values()):
        raise ValueError(f"--{flag} takes NAME:SHARE pairs such as a:9,b:1; got {','.join(entries)!r}.")
    return mix


def with_names(
    arrivals: Sequence[Arrival], field: str, mix: Mapping[str, float], seed: int = 0
) -> list[Arrival]:
    """Deals out a `tenant` or an `adapter` at random, in the proportions of `mix`. An empty name is none."""
    names = random.Random(f"{field}s {seed}").choices(list(mix), list(mix.values()), k=len(arrivals))
    changes: list[dict[str, Any]] = [{field: name or None} for name in names]
    return [dataclasses.replace(a, **change) for a, change in zip(arrivals, changes, strict=True)]


def synthetic_workload(
    num_requests: int,
    request_rate: float,
    *,
    burstiness: float = 1.0,
    input_len: int | Lengths = 512,
    output_len: int | Lengths = 128,
    length_spread: float = 0.7,
    priority_mix: Mapping[int, float] | None = None,
    shared_prefix_len: int = 0,
    num_prefixes: int = 1,
    prefix_skew: float = 1.0,
    seed: int = 0,
) -> list[Arrival]:
    """Random arrivals. A length that is given as a number is the mean of a log-normal.

    Args:
      num_requests: How many.
      request_rate: Mean requests per second. Infinity sends all at once.
      burstiness: Shape of the gamma-distributed gaps. 1 is a Poisson process, and less is burstier.
      input_len: Length of a prompt, after its shared prefix.
      output_len: Length of an answer.
      length_spread: Standard deviation of the logarithm of a length with a mean. 0 gives fixed lengths.
      priority_mix: The weight of each priority. By default all are 0.
      shared_prefix_len: Length of the prefix that a prompt starts with. 0 shares nothing.
      num_prefixes: How many different prefixes there are.
      prefix_skew: Zipf exponent of the prefixes' popularity. 0 is even.
      seed: The same seed gives the same workload.
    """
    mix = priority_mix or {0: 1.0}
    counts = {"num_requests": num_requests, "num_prefixes": num_prefixes}
    for field, count in (counts | {"input_len": input_len, "output_len": output_len}).items():
        if not isinstance(count, Lengths):
            check_int(field, count, low=1)
    check_int("shared_prefix_len", shared_prefix_len, low=0)
    check_number("prefix_skew", prefix_skew, low=0)
    check_number("burstiness", burstiness, low=0.001)
    if not 0 <= length_spread <= 10:
        raise ValueError(f"length_spread must be from 0 to 10, got {length_spread}")
    if not request_rate > 0:
        raise ValueError(f"request_rate must be above 0, got {request_rate}")
    if not all(0 < weight < math.inf for weight in mix.values()):
        raise ValueError(f"the weights in priority_mix must be finite and above 0, got {dict(mix)}")

    rng = random.Random(seed)
    popularity = list(itertools.accumulate((k + 1) ** -prefix_skew for k in range(num_prefixes)))

    def length(given: int | Lengths) -> int:
        if isinstance(given, Lengths):
            return given.draw(rng)
        return max(1, round(given * rng.lognormvariate(-(length_spread**2) / 2, length_spread)))

    arrivals, time = [], 0.0
    for priority in rng.choices(list(mix), list(mix.values()), k=num_requests):
        blocks = tuple(rng.choices(range(num_prefixes), cum_weights=popularity)) if shared_prefix_len else ()
        num_prompt = shared_prefix_len + length(input_len)
        arrivals.append(
            Arrival(
                time, num_prompt, length(output_len), priority, blocks=blocks, block_size=shared_prefix_len
            )
        )
        time += rng.gammavariate(burstiness, 1 / burstiness) / request_rate
    return arrivals
