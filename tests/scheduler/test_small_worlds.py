"""Every request ends, in every world that can be put together from a few small parts.

A world is a pool, a mode (with or without a plan in flight) and a list of requests, each with a shape, a
priority, a pin and the number of steps between it and the one before.
"""

import itertools
import os

import pytest

from pagejax.scheduler import Request, Router, SchedulerConfig

# A prompt and its max_tokens. With 2 tokens a page they grow to 3 pages, and the last two share their first.
SHAPES = [([0], 6), ([1, 1, 1], 3), ([1, 1, 1, 1, 2], 1)]
FLEXIBLE, STRICT = (None, True), (0, False)


def parts(shapes=SHAPES, priorities=(0, 1), pins=(FLEXIBLE,), gaps=(0, 2)):
    return list(itertools.product(shapes, priorities, pins, gaps))


# Ranks, the most requests, what a request may be, and the pools as (pages, slots, tokens, headroom).
POOLS = [(3, 4, 4, 0), (4, 2, 2, 0), (5, 4, 8, 1), (6, 4, 8, 0)]
FAMILIES = [
    (1, 3, parts(), POOLS),
    (1, 4, parts(SHAPES[:2], gaps=[1]), POOLS),
    (2, 3, parts(SHAPES[:2], pins=[FLEXIBLE, STRICT], gaps=[1]), POOLS[:2]),
    (2, 4, parts(SHAPES[:1], pins=[FLEXIBLE, STRICT]), POOLS[:1]),
]
if os.environ.get("PAGEJAX_THOROUGH"):
    FAMILIES = [(1, 4, parts(), POOLS), (2, 4, parts(SHAPES[:2], pins=[FLEXIBLE, STRICT]), POOLS)]


def run_world(config, num_ranks, overlap, requests):
    router, in_flight, arrivals, time = Router(config, num_ranks), [], [], 0
    for index, ((prompt, max_tokens), priority, (dp_rank, dp_relax), gap) in enumerate(requests):
        time += gap
        arrivals.append(
            (time, Request(str(index), prompt, max_tokens, priority, dp_rank=dp_rank, dp_relax=dp_relax))
        )
    num_left = {request.request_id: request.max_tokens for _, request in arrivals}
    # The first request in the order advances in every step, bar a few when it takes the lead.
    for step in range(time + sum(len(r.prompt_token_ids) + r.max_tokens + 2 for _, r in arrivals)):
        for arrival_time, request in arrivals:
            if arrival_time == step:
                router.add(request)
        in_flight.append(router.schedule())
        if len(in_flight) > overlap:
            plans = in_flight.pop(0)
            sampled = {item.request_id: [1] for plan in plans for item in plan.scheduled if item.num_samples}
            for name in sampled:
                num_left[name] -= 1
            for name in router.commit(plans, sampled):
                assert num_left.pop(name) == 0, "a request ended with too many or too few tokens"
        if not num_left:
            assert not any(rank.num_held_pages for rank in router.stats().ranks), "a page leaked"
            return
    raise AssertionError(
        f"requests {list(num_left)} never end: {config}, {num_ranks=}, {overlap=}, {requests}"
    )


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f[:2] == (2, 3) else pytest.mark.slow) for f in FAMILIES],
    ids=lambda family: f"{family[0]}ranks-{family[1]}requests",
)
def test_every_request_ends(family, **caches):
    num_ranks, max_requests, choices, pools = family
    openers = [
        part for part in choices if part[-1] == choices[0][-1]
    ]  # a gap before the first changes nothing
    for num_pages, num_slots, num_tokens, headroom in pools:
        config = SchedulerConfig(
            num_pages=num_pages,
            page_size=2,
            max_num_seqs=num_slots,
            max_num_batched_tokens=num_tokens,
            headroom_pages=headroom,
            **caches,
        )
        for count, overlap in itertools.product(range(max_requests), (False, True)):
            for requests in itertools.product(openers, *[choices] * count):
                run_world(config, num_ranks, overlap, requests)


@pytest.mark.slow
def test_every_request_ends_with_windows_and_states():
    test_every_request_ends((1, 3, parts(), POOLS[:2]), windows=(None, 2, 2), num_states=8)
