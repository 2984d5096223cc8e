"""Random use of the router, held to every rule after every call."""

import os

import pytest

from tests.scheduler.machine import CACHES, NUM_EXAMPLES, NUM_WALKS, SERVICES, random_walk, run_machine

SCALE = 30 if os.environ.get("PAGEJAX_THOROUGH") else 1
every_share = pytest.mark.parametrize("share", [0.2, pytest.param(SCALE, marks=pytest.mark.slow)])


@every_share
def test_state_machine(share):
    run_machine(int(NUM_EXAMPLES * share))


@every_share
@pytest.mark.parametrize(
    "kind", [{}, *({"caches": c} for c in CACHES), *({"service": s} for s in SERVICES)], ids=str
)
def test_random_walks(share, kind):
    for seed in range(int(NUM_WALKS * share / (3 if kind else 1))):
        try:
            random_walk(seed, **kind)
        except Exception as error:
            error.add_note(f"in random_walk({seed}, **{kind})")
            raise
