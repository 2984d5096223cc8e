"""Random use of the router, held to every rule after every call."""

import os

from tests.scheduler.machine import NUM_EXAMPLES, NUM_WALKS, random_walk, run_machine

SCALE = 30 if os.environ.get("PAGEJAX_THOROUGH") else 1


def test_state_machine():
    run_machine(NUM_EXAMPLES * SCALE)


def test_random_walks():
    for seed in range(NUM_WALKS * SCALE):
        try:
            random_walk(seed)
        except Exception as error:
            error.add_note(f"in random_walk({seed})")
            raise
