"""Gives the arrivals of a synthetic workload the prompts that `pagejax bench` sends."""

import dataclasses
import math
import random
from collections.abc import Mapping

from pagejax.scheduler.simulation.workload import Lengths, synthetic_workload

# Every vocabulary has these ids, and each of these words is one token in most.
_TOKEN_IDS = range(32, 256)
_TEXT = "the of and to in is that it for on with as was at by be this from or have an they one you had not"
_WORDS = _TEXT.split()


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
    arrivals = synthetic_workload(
        num_prompts,
        request_rate,
        input_len=input_len,
        output_len=output_len,
        priority_mix=priority_mix,
        shared_prefix_len=shared_prefix_len,
        seed=seed,
    )
    rng = random.Random(f"prompts {seed}")  # not the numbers that chose the lengths
    prefix = rng.choices(_TOKEN_IDS, k=shared_prefix_len)
    requests = []
    for arrival in arrivals:
        ids = prefix + rng.choices(_TOKEN_IDS, k=arrival.prompt_tokens - shared_prefix_len)
        prompt = " ".join(_WORDS[i % len(_WORDS)] for i in ids) if words else ids
        requests.append(
            BenchRequest(
                prompt=prompt,
                max_tokens=arrival.output_tokens,
                priority=arrival.priority,
                send_time=arrival.time,
            )
        )
    return requests
