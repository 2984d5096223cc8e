"""What only the Triton backend has: splits and their merge, the fused write, plans and the tuning table."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels import (
    BlockSizes,
    new_kv_cache,
)
from pagejax.pallas_kernels.attention import plans
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.plans import Tile
from pagejax.pallas_kernels.attention.triton import tuning
from pagejax.pallas_kernels.attention.triton.tuning import TABLE_PATH, Shape, Tiling, choose_tilings
from tests.pallas_kernels.attention.cases import SCENARIOS, check, make_problem, needs, run

pytestmark = needs("triton")

BF16 = jnp.dtype(jnp.bfloat16)
LLAMA = Shape(group=4, head_dim=128, q_dtype=BF16, cache_dtype=BF16)
SMALLEST = BlockSizes(decode_kv=16, prefill_q=4, prefill_kv=16)
LONG = {"head_dim": 16, "max_pages": 40, "num_pages": 128}


def options(sliding_window=None):
    fixed = {"scale": 1.0, "soft_cap": None, "decode_only": False, "interpret": True}
    return AttentionOptions(sliding_window=sliding_window, block_sizes=BlockSizes(), **fixed)


def live_tiles(columns):
    tiles = [Tile(*row) for row in np.transpose(columns).tolist()]
    return [tile for tile in tiles if tile.num_tokens]


@pytest.mark.slow
@pytest.mark.parametrize("sliding_window", [None, 150])
def test_drafts_and_chunks_across_the_edges_of_blocks(sliding_window):
    # The first rows of (8, 260) see none of the last block; 8 and 9 tokens go to different kernels.
    lengths = [(8, 260), (2, 257), (9, 257), (6, 6), (3, 384), (30, 290)]
    check("triton", make_problem(lengths, **LONG), block_sizes=SMALLEST, sliding_window=sliding_window)


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", ["float32", "int8"])
def test_the_last_split_writes_the_new_token(cache_dtype):
    lengths = [(1, 257), (1, 256), (0, 300), (1, 640), (1, 129)]
    check("triton", make_problem(lengths, num_tokens=4, **LONG), cache_dtype, decode_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("sliding_window", [None, 300])
def test_a_short_chunk_after_a_long_context_is_split(sliding_window):
    problem = make_problem([(10, 640), (1, 300), (9, 9)], **LONG)
    tiling = choose_tilings(LLAMA, SMALLEST, decode_only=False)[1]
    tiles = plans.prefill_tiles(problem.batch, 64, 9, tiling.q_tokens, options(sliding_window))
    assert len(live_tiles(plans.split_keys(tiles, 32, tiling, (64, 64))[0])) > len(live_tiles(tiles))
    check("triton", problem, block_sizes=SMALLEST, sliding_window=sliding_window)


@pytest.mark.slow
def test_more_splits_than_one_merge_step_takes():
    shapes = {"num_heads": 32, "num_kv_heads": 1, "head_dim": 128, "max_pages": 64, "num_pages": 64}
    check("triton", make_problem([(1, 1000)], num_tokens=3, max_seqs=1, **shapes), decode_only=True)


@pytest.mark.slow
def test_small_values_survive_an_int8_cache_under_float16():
    problem = make_problem(SCENARIOS["decodes"], num_tokens=8, dtype=np.float16)
    expected = run("triton", problem, np.int8, decode_only=True).out
    problem.v[:] /= 1024
    problem.v_pages[:] /= 1024
    out = run("triton", problem, np.int8, decode_only=True).out
    assert np.linalg.norm(1024 * out.astype(float) - expected) < 2e-3 * np.linalg.norm(expected.astype(float))


@functools.partial(jax.jit, static_argnums=(1, 2))
def split_decodes(batch, tiling, sliding_window):
    tiles = plans.decode_tiles(batch, 1, options(sliding_window))
    return plans.split_keys(tiles, 64, tiling, (8, 8))


@pytest.mark.parametrize("sliding_window", [None, 1000])
@pytest.mark.parametrize("kv_lens", [[32768], [4096] * 8, [1, 70, 20000, 129, 5000], [3] * 8])
def test_splits_read_each_visible_key_once_in_even_shares(kv_lens, sliding_window):
    batch = make_problem([]).batch._replace(
        kv_lens=np.resize(np.int32(kv_lens), 8),
        query_starts=np.arange(9, dtype=np.int32),
        num_seqs=len(kv_lens),
    )
    tiling = Tiling(q_tokens=1, kv_tokens=64, num_warps=4, num_stages=3, programs=64)
    splits, partials, _ = jax.device_get(split_decodes(batch, tiling, sliding_window))
    used = [partial for partial in partials[splits.num_tokens > 0].tolist() if partial >= 0]
    assert used == list(range(len(used))) and len(used) <= 2 * 64
    splits = live_tiles(splits)
    for seq, kv_len in enumerate(kv_lens):
        keys = [key for tile in splits if tile.seq == seq for key in range(tile.kv_start, tile.kv_end)]
        assert keys == list(range(kv_len))[-(sliding_window or kv_len) :]
    sizes = [tile.kv_end - tile.kv_start for tile in splits]
    assert max(sizes) <= max(sum(sizes) / 64 + 2 * 64, 128)


def test_prefill_tiles_stop_at_the_diagonal_and_start_at_the_window():
    batch = make_problem([(1, 9), (40, 100), (8, 8)]).batch
    plan = jax.jit(plans.prefill_tiles, static_argnums=(1, 2, 3, 4))(batch, 64, 9, 16, options(70))
    spans = [(tile.first_token, tile.num_tokens, tile.kv_start, tile.kv_end) for tile in live_tiles(plan)]
    assert spans == [(33, 8, 23, 100), (17, 16, 7, 92), (1, 16, 0, 76)]


def tilings_on(kind, shape):
    device = jax.sharding.AbstractDevice(kind, None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return choose_tilings(shape, BlockSizes(), decode_only=True)


def test_each_table_entry_is_chosen_for_its_device_and_shape(monkeypatch):
    shapes = [
        dataclasses.replace(LLAMA, head_dim=d, cache_dtype=t)
        for d in (64, 128)
        for t in (BF16, np.dtype("int8"))
    ]
    table = json.loads(TABLE_PATH.read_text())
    for kind, first in (("one card", 1000), ("a second card", 2000)):  # the shipped table may be empty
        table[kind] = {
            shape.key: {"decode": {"kv_tokens": 32, "num_warps": 2, "num_stages": 5, "programs": first + i}}
            for i, shape in enumerate(shapes[:3])
        }
    monkeypatch.setattr(tuning, "_table", lambda: table)
    assert [tilings_on("a second card", shape)[0].programs for shape in shapes] == [2000, 2001, 2002, 512]
    for kind, entries in table.items():
        assert set(entries) <= {shape.key for shape in shapes}
        for shape in shapes:
            entry = entries.get(shape.key, {})
            assert tilings_on(kind, shape) == choose_tilings(shape, BlockSizes(), True, entry)
    assert tilings_on("another card", LLAMA) == choose_tilings(LLAMA, BlockSizes(), True, {})


def test_block_sizes_override_the_table():
    decode, prefill = choose_tilings(LLAMA, BlockSizes(decode_kv=256, prefill_q=2, prefill_kv=16), False)
    assert (decode.kv_tokens, prefill.q_tokens, prefill.kv_tokens) == (256, 2, 16)


def test_refusals():
    with pytest.raises(ValueError, match="decode_kv of at least 16"):
        run("triton", make_problem(), block_sizes=BlockSizes(decode_kv=8))
    with pytest.raises(ValueError, match="head_dim up to 512, got 576"):
        new_kv_cache(1, 16, 1, 576, BF16, "triton")
    with pytest.raises(ValueError, match="value_dim up to 512, got 576"):
        new_kv_cache(1, 16, 1, 576, BF16, "triton", value_dim=576)
    with pytest.raises(ValueError, match="latent up to 576, got 640"):
        new_kv_cache(1, 16, 1, 640, BF16, "triton", value_dim=512)
    with pytest.raises(ValueError, match="at most 131072 or above 262144"):
        jax.eval_shape(lambda: new_kv_cache(131073, 16, 8, 128, np.int8, "triton"))
