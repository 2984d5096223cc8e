"""What only the TPU kernel has: DMAs that must not race or move more than needed, and tiles of the batch.

Pallas's TPU interpreter models the chip's memories and DMAs. It fills fresh VMEM with NaN, and runs a DMA
either at once or only when it is waited for.
"""

import collections

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels import BlockSizes, new_kv_cache, paged_attention
from pagejax.pallas_kernels.attention.tpu.backend import MAX_PAGE_TABLE_ENTRIES
from pagejax.pallas_kernels.attention.tpu.blocks import BlockMover
from tests.pallas_kernels.attention.cases import ON_CPU, TESTED_BACKENDS, check, make_problem, run

pytestmark = pytest.mark.skipif("tpu" not in TESTED_BACKENDS, reason="needs a TPU or the CPU's interpreter")
interpreted = pytest.mark.skipif(not ON_CPU, reason="needs the CPU's interpreter")

SMALL_BLOCKS = BlockSizes(decode_kv=128, prefill_q=16, prefill_kv=128)
# In tiles of 16 tokens: decodes of one and two blocks that use every slot again, a prefill that crosses a
# block's edge and goes on in the next tile from the middle of a page, and a tile of padding.
BUSY = [(1, 140), (1, 3), (0, 9), (1, 17), (1, 32), (25, 140), (2, 17)]
BUSY_SHAPES = {"num_heads": 4, "num_kv_heads": 1, "num_tokens": 48, "max_pages": 10, "num_pages": 28}


@pytest.fixture
def fresh_interpreter():
    """No trace of a patched kernel, and no state of a failed one, reaches another test."""
    jax.clear_caches()
    yield
    pltpu.reset_tpu_interpret_mode_state()
    jax.clear_caches()


def finds_race(attend, dma_mode="on_wait", **options):
    """`attend` is `run`, or `check` to hold the result to the reference too."""
    # Each DMA draws an entry of the clock. With the default of one entry, races between DMAs go unseen.
    np.random.seed(0)
    params = pltpu.InterpretParams(detect_races=True, dma_execution_mode=dma_mode, vector_clock_size=4096)
    try:
        attend(
            "tpu", make_problem(BUSY, **BUSY_SHAPES), block_sizes=SMALL_BLOCKS, interpret=params, **options
        )
    except Exception as error:  # from jax 0.12 on
        if "RACE DETECTED" not in str(error):
            raise
        return True
    return interpreter.races.races_found


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(("cache_dtype", "dma_mode"), [("float32", "on_wait"), ("int8", "eager")])
def test_no_dma_races(cache_dtype, dma_mode):
    assert not finds_race(check, cache_dtype=cache_dtype, dma_mode=dma_mode)


@pytest.mark.slow
@interpreted
@pytest.mark.usefixtures("fresh_interpreter")
def test_the_detector_finds_a_slot_reused_before_it_has_drained(monkeypatch):
    start_fetch, finish_writes = BlockMover.start_fetch, BlockMover.finish_writes

    def wait_too_late(mover, block):
        with monkeypatch.context() as patch:
            patch.setattr(BlockMover, "finish_writes", lambda *_: None)
            start_fetch(mover, block)
        finish_writes(mover, block.slot)

    monkeypatch.setattr(BlockMover, "start_fetch", wait_too_late)
    assert finds_race(run)


@pytest.fixture
def cache_traffic(monkeypatch):
    """The bytes that the interpreter's DMAs "read" from HBM and "write" to it."""
    traffic, execute_write = collections.Counter(), interpreter.DMA.execute_write

    def counting(dma):
        if dma.data is not None:
            to_vmem = interpreter.TPU_MEMORY_SPACE_NAMES[dma.dst_memory_space] == "vmem"
            traffic["read" if to_vmem else "write"] += dma.data.nbytes
        execute_write(dma)

    monkeypatch.setattr(interpreter.DMA, "execute_write", counting)
    return traffic


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("lengths", "options", "pages_read", "strips_written"),
    [
        # Each live page once, whatever the table's width and the number of query heads.
        ([(1, 130), (0, 60), (1, 32), (1, 1)], {"decode_only": True}, 5 + 1 + 1, 3),
        # The decode sees the positions 260:300, and the chunk of 280:300 sees 241:300.
        ([(1, 300), (20, 300)], {"sliding_window": 40}, 2 + 3, 1 + 2),
    ],
)
def test_only_the_pages_that_are_seen_move(cache_traffic, lengths, options, pages_read, strips_written):
    problem = make_problem(lengths, page_size=32, num_tokens=32, max_pages=64, num_pages=24)
    check("tpu", problem, interpret=pltpu.InterpretParams(), **options)
    token_bytes = 2 * problem.k[0].nbytes
    assert cache_traffic == {
        "read": pages_read * 32 * token_bytes,
        "write": strips_written * 16 * token_bytes,
    }


@pytest.mark.slow
@pytest.mark.parametrize(("cache_dtype", "page_size"), [("float32", 8), ("int8", 8), ("int8", 256)])
def test_tiles_and_blocks_at_the_extreme_page_sizes(cache_dtype, page_size):
    shapes = {"page_size": page_size, "max_pages": 768 // page_size, "num_pages": 4 + 1280 // page_size}
    problem = make_problem([(1, 600), (45, 530), (3, 4)], num_heads=10, num_kv_heads=5, **shapes)
    check("tpu", problem, cache_dtype, block_sizes=BlockSizes(decode_kv=256, prefill_q=32, prefill_kv=128))


@pytest.mark.slow
@pytest.mark.parametrize("sliding_window", [150, 2**31 - 1])
def test_a_tile_of_several_windows_of_rows(sliding_window):
    """Groups of 7 in a tile of 176 tokens are 1232 rows: the last window overlaps the one before."""
    shapes = {"num_heads": 7, "num_kv_heads": 1, "num_tokens": 176, "max_pages": 20}
    problem = make_problem([(5, 40), (171, 300)], **shapes)
    blocks = BlockSizes(prefill_q=256, prefill_kv=128)
    check("tpu", problem, block_sizes=blocks, sliding_window=sliding_window)


@pytest.mark.slow
@interpreted
def test_a_wrong_page_id_moves_nothing_outside_the_cache():
    """The chip's bounds checks are off. The interpreter raises where they would."""
    problem = make_problem([(1, 20), (1, 5)], num_tokens=2)
    problem.batch.page_table[0, :2] = -7, 10**6
    out = run("tpu", problem, decode_only=True, interpret=pltpu.InterpretParams()).out
    assert np.isfinite(out[1]).all()


def test_a_page_table_too_large_for_scalar_memory_is_refused():
    problem = make_problem(max_pages=MAX_PAGE_TABLE_ENTRIES // 8 + 1)
    with pytest.raises(ValueError, match=r"scalar memory.*Raise page_size"):
        run("tpu", problem)


def test_float16_is_refused_in_the_cache_and_in_the_queries():
    with pytest.raises(ValueError, match=r"float16.*Use bfloat16"):
        new_kv_cache(4, 16, 2, 64, np.float16, "tpu")
    with pytest.raises(ValueError, match=r"float16.*Use bfloat16"):
        run("tpu", make_problem(dtype=np.float16), np.int8)


def test_a_page_below_one_tile_is_refused():
    with pytest.raises(ValueError, match="page_size of at least 8"):
        new_kv_cache(4, 4, 2, 64, np.float32, "tpu")


def test_the_cost_estimate_is_exact_for_decodes_that_fill_the_cache():
    problem = make_problem([(1, 128)] * 16, num_tokens=16, max_seqs=16, num_pages=128, head_dim=128)
    cache = new_kv_cache(128, 16, 2, 128, np.float32, "tpu")
    q, k, v = problem[:3]
    traced = jax.make_jaxpr(lambda: paged_attention(q, k, v, cache, problem.batch, interpret=True))()
    (call,) = (eqn for eqn in traced.eqns[-1].params["jaxpr"].eqns if eqn.primitive.name == "pallas_call")
    cost = call.params["cost_estimate"]
    assert cost.flops == 2 * 2 * q.size * 128
    assert cost.bytes_accessed == 2 * (problem.k_pages.nbytes + q.nbytes + k.nbytes + v.nbytes)
