"""What only the Mosaic backend has: a path for each generation of card, barriers, and its own tilings."""

import importlib
import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels import BlockSizes, new_kv_cache
from pagejax.pallas_kernels.attention.backends import why_unavailable
from pagejax.pallas_kernels.attention.quantize import FP8
from pagejax.pallas_kernels.gpu import current_card
from tests.compile_check.cards import CARDS
from tests.compile_check.kernel_cases import trace_attention
from tests.pallas_kernels.attention.cases import ON_CPU, check, make_problem, needs, on_card

pytestmark = needs("mosaic")
interpreted = pytest.mark.skipif(not ON_CPU, reason="needs the CPU's interpreter")

if not why_unavailable("mosaic"):
    from pagejax.pallas_kernels.attention.mosaic import tuning
    from pagejax.pallas_kernels.mosaic.machine import MATRIX, Machine, plgpu

BF16, INT8 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.int8)
SMALLEST = BlockSizes(decode_kv=64, prefill_kv=64)
# Each program takes several items, both rings go round, and a last page is half empty.
BUSY = [(1, 200), (70, 203), (0, 9), (5, 5), (1, 64)]
BUSY_SHAPES = {"num_heads": 2, "num_kv_heads": 1, "num_tokens": 80, "max_seqs": 5, "max_pages": 13}


def busy_problem(decode_only, head_dim=64):
    lengths = [(min(new, 1), total) for new, total in BUSY] if decode_only else BUSY
    return make_problem(
        lengths, num_pages=36, head_dim=head_dim, **BUSY_SHAPES | ({"num_tokens": 5} if decode_only else {})
    )


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("card", "cache_dtype", "decode_only"),
    [("a100", None, False), ("l40s", FP8, True), ("b200", INT8, False)],
)
def test_the_path_of_another_generation(card, cache_dtype, decode_only):
    with on_card(card):
        check("mosaic", busy_problem(decode_only), cache_dtype, decode_only=decode_only, sliding_window=150)


def finds_race(attend, cache_dtype=None, decode_only=False, head_dim=64, value_dim=None):
    """`attend` is `run`, or `check` to hold the result to the reference too."""
    options = {"block_sizes": SMALLEST, "interpret": plgpu.InterpretGPUParams(detect_races=True)}
    try:
        with on_card("h100"):
            problem = busy_problem(decode_only, head_dim)
            attend("mosaic", problem, cache_dtype, decode_only=decode_only, value_dim=value_dim, **options)
    except Exception as error:  # from jax 0.12 on
        if "RACE DETECTED" not in str(error):
            raise
        return True
    return (
        importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks").get_races().races_found
    )


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    ("cache_dtype", "decode_only", "head_dim", "value_dim"),
    [(None, False, 64, None), (INT8, True, 64, None), (None, True, 384, None), (FP8, True, 80, 64)],
)
def test_the_detector_finds_no_race(cache_dtype, decode_only, head_dim, value_dim):
    assert not finds_race(check, cache_dtype, decode_only, head_dim, value_dim)


@pytest.mark.slow
@interpreted
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="needs the interpreter's own wgmma")
def test_the_detector_finds_a_store_that_is_not_committed():
    """In a process of its own, since a failed interpreter fails every later call."""
    program = (
        f"import {__name__} as t; from tests.pallas_kernels.attention.cases import run; "
        "t.plgpu.commit_smem = lambda: None; print(t.finds_race(run, None, True))"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | paths, capture_output=True, text=True
    )
    assert done.stdout.split()[-1:] == ["True"], done.stderr[-2000:]


@interpreted
@pytest.mark.parametrize(("card", "cache_dtype", "tokens"), [("h100", "bfloat16", 64), ("a100", "int8", 1)])
def test_this_jax_lowers_the_kernels_for_a_card(card, cache_dtype, tokens):
    """The compile check has one JAX. This needs no CUDA plugin, and proves less than compiling does."""
    with CARDS[card].tracing():
        traced, _ = trace_attention("mosaic", None, (4, 2, 64), tokens, cache_dtype=cache_dtype)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == (2 if tokens == 1 else 4)


def test_scores_lie_in_the_registers_as_the_left_operand_of_mma_does():
    """Without `wgmma` the weights are only renamed from one layout to the other. No interpreter runs that."""

    def places(layout, shape=(64, 64)):
        sizes = layout.tiling.tile_shape(shape)
        spread = [*layout.partitioned_warp_dims, *layout.partitioned_lane_dims, layout.vector_dim]
        for index in itertools.product(*map(range, shape)):
            tiled = list(layout.tiling.tile_indices(index))
            thread_and_half = np.ravel_multi_index([tiled[d] for d in spread], [sizes[d] for d in spread])
            for d in spread:
                tiled[d] = 0
            yield thread_and_half, np.ravel_multi_index(tiled, layout.registers_shape(shape))

    result = list(places(MATRIX.to_mgpu()))
    assert len(set(result)) == 64 * 64
    assert list(places(plgpu.Layout.MMA_LHS(BF16).to_mgpu())) == result


def tiling_on(card, kernel, sizes=None, head_dim=128, cache_dtype=BF16):
    shape = tuning.Shape(group=4, key_dim=head_dim, value_dim=head_dim, cache_dtype=cache_dtype)
    with CARDS[card].tracing():
        return tuning.choose_tiling(kernel, Machine(current_card(), False), shape, sizes or BlockSizes())


@interpreted
def test_a_table_entry_serves_its_own_card_and_shape_and_yields_to_block_sizes(monkeypatch):
    entry = {"decode": {"kv_tokens": 128, "stages": 3, "per_core": 1}}
    table = {CARDS["h100"].device_kind: {"key_dim=128 value_dim=128 kv_bytes=2": entry}}
    monkeypatch.setattr(tuning, "_table", lambda: table)
    tuned = tiling_on("h100", "decode")
    assert (tuned.kv_tokens, tuned.stages, tuned.programs) == (128, 3, 132)
    assert tiling_on("a100", "decode").stages == tiling_on("h100", "decode", head_dim=64).stages == 2
    assert tiling_on("h100", "decode", BlockSizes(decode_kv=64)).kv_tokens == 64


@pytest.mark.parametrize("card", CARDS)
def test_every_head_size_has_a_tiling_on_every_card(card):
    for kernel, head_dim, dtype in itertools.product(
        ("decode", "prefill"), (64, 128, 192, 256), (BF16, INT8)
    ):
        tiling = tiling_on(card, kernel, head_dim=head_dim, cache_dtype=dtype)
        assert (tiling.consumers == 2) <= (card == "h100" and kernel == "prefill" and dtype == BF16)


def test_refusals():
    with pytest.raises(ValueError, match=r"does not serve float32\. Use bfloat16 or float16, or use the xla"):
        new_kv_cache(1, 16, 1, 64, np.float32, "mosaic")
    with pytest.raises(ValueError, match="page_size of at least 16, got 8"):
        new_kv_cache(1, 8, 1, 64, BF16, "mosaic")
    with pytest.raises(ValueError, match="head_dim up to 512"):
        new_kv_cache(1, 16, 1, 576, BF16, "mosaic")
    for head_dim, value_dim in ((512, None), (80, 64)):
        refused = pytest.raises(
            ValueError, match=r"227 KiB of shared memory.*has 163. Use the triton backend"
        )
        with CARDS["a100"].tracing(), refused:
            jax.eval_shape(
                lambda d=head_dim, v=value_dim: new_kv_cache(1, 16, 1, d, BF16, "mosaic", value_dim=v)
            )
    with pytest.raises(
        ValueError, match="over 256 wide, the mosaic backend needs a decode_kv and a prefill_kv of 64"
    ):
        tiling_on("h100", "decode", BlockSizes(decode_kv=128), head_dim=512)
    with pytest.raises(ValueError, match="decode_kv and a prefill_kv of 64 to 256"):
        tiling_on("h100", "decode", BlockSizes(decode_kv=32))
    with pytest.raises(ValueError, match=r"KiB of shared memory.*has 99. Lower prefill_kv"):
        tiling_on("l40s", "prefill", BlockSizes(prefill_kv=256))
