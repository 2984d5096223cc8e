"""What keeps the garbage collector's pauses short."""

import gc
import subprocess
import sys

import pytest

from benchmarks.server_process import child_environment
from pagejax.runtime.server.processes.collector import YoungPrompts
from tests.support.engines import greedy

REQUESTS = """
import gc, sys
from pagejax.runtime.server.processes.collector import defer_full_collections

defer_full_collections(spare_blocks=100_000)
before, blocks = gc.get_stats()[2]["collections"], sys.getallocatedblocks()
under_way, peak = [], 0
for index in range(1_000_000):
    under_way.append(request := [])
    if {leaves_a_cycle}:
        request.append(request)
    if len(under_way) == 50_000:
        under_way, peak = [], max(peak, sys.getallocatedblocks())
print(gc.get_stats()[2]["collections"] - before, peak - 2 * blocks)
"""


@pytest.mark.parametrize("leaves_a_cycle", [False, True])
def test_a_full_collection_comes_only_when_garbage_piles_up(leaves_a_cycle):
    command = [sys.executable, "-c", REQUESTS.format(leaves_a_cycle=leaves_a_cycle)]
    num_full, num_blocks = map(int, subprocess.check_output(command, env=child_environment()).split())
    assert bool(num_full) == leaves_a_cycle and num_blocks < 500_000


def test_few_prompts_are_ever_young(llm):
    gc.collect()  # so that none comes by itself
    request, young = llm.engine.prepare_request("a", [1] * 32, greedy(1)), YoungPrompts()
    prompt = request.prompt_token_ids
    assert any(each is prompt for each in gc.get_objects(0) + gc.get_objects(1))
    young.add([request] * 2048)
    assert not any(each is prompt for each in gc.get_objects(0) + gc.get_objects(1))
