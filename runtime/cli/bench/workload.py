"""The seeded list of requests that `pagejax bench` sends."""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence

# Every vocabulary has these ids, and each of these words is one token in most.
_TOKEN_IDS = range(32, 256)
_TEXT = "the of and to in is that it for on with as was at by be this from or have an they one you had not"
_WORDS = _TEXT.split()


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchRequest:
    prompt: str | list[int]
    max_tokens: int
    priority: int = 0
    send_time: float = 0.0  # seconds after the start


def make_workload(
    *,
    num_prompts: int,
    input_len: Lengths,
    output_len: Lengths,
    request_rate: float = math.inf,
    priority_mix: Mapping[int, float] | None = None,
    shared_prefix_len: int = 0,
    words: bool = False,
    seed: int = 0,
) -> list[BenchRequest]:
    """Random prompts, as token ids or as words, that arrive as a Poisson process."""
    rng, mix = random.Random(seed), priority_mix or {0: 1.0}
    prefix = rng.choices(_TOKEN_IDS, k=shared_prefix_len)
    requests, send_time = [], 0.0
    for _ in range(num_prompts):
        ids = prefix + rng.choices(_TOKEN_IDS, k=input_len.draw(rng))
        request = BenchRequest(
            prompt=" ".join(_WORDS[i % len(_WORDS)] for i in ids) if words else ids,
            max_tokens=output_len.draw(rng),
            priority=rng.choices(list(mix), list(mix.values()))[0],
            send_time=send_time,
        )
        requests.append(request)
        send_time += rng.expovariate(request_rate)
    return requests
