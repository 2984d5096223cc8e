"""What the caches take and what they hold. Nothing here allocates or compiles."""

import dataclasses
from array import array

import jax
import numpy as np
import pytest

from pagejax.pallas_kernels import new_kv_cache
from pagejax.runtime.device.setup.blueprint import draw_up
from pagejax.runtime.device.setup.page_layout import lay_out
from pagejax.runtime.engine.step_loop import make_router
from pagejax.runtime.values.options import EngineOptions
from pagejax.scheduler import Request, Router
from tests.support.mixed_model import mixed_model
from tests.support.tiny import tiny_config, write_json

GB = 2**30
GEMMA_3_27B = {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 131072,
}


def most_decoding_at_once(config, length, count):
    """Of `count` different requests that end at `length` tokens, before any is preempted."""
    router, most = Router(config), 0
    for index in range(count):
        router.add(Request(str(index), array("i", [index]) * (length - 256), max_tokens=256))
    while True:
        (plan,) = router.schedule()
        sampled = {item.request_id: [0] for item in plan.scheduled if item.num_samples}
        most = max(most, len(sampled))
        if plan.preempted or router.commit([plan], sampled):
            return most


def test_gemma_3_27b_holds_four_times_the_sequences_of_32k_tokens(tmp_path):
    config = tiny_config("gemma3_text", **GEMMA_3_27B)
    config.pop("layer_types", None)
    write_json(tmp_path / "config.json", config)
    whole_page = 62 * 16 * 2 * 16 * 128 * 2  # bytes, if every layer kept every token
    sizes = {"num_pages": 3800, "max_num_batched_tokens": 2048, "max_model_len": 32768}
    options = EngineOptions(model=tmp_path, load_format="dummy", dtype="bfloat16", **sizes)
    blueprint = draw_up(options, memory_bytes=141 * GB)
    pool_bytes = sum(buffer.size * buffer.dtype.itemsize for buffer in blueprint.abstract_state.caches)
    config = make_router(blueprint).config
    assert most_decoding_at_once(config, 32768, 10) >= 4 * pool_bytes / (2048 * whole_page) > 7
    # The same pool, and not a share of it that was set aside, serves sequences that fit in the window.
    config = dataclasses.replace(config, max_num_seqs=256, headroom_pages=0)
    assert most_decoding_at_once(config, 1024, 59) >= 0.9 * pool_bytes / (64 * whole_page) > 56


def layout_of(layers, dtype="bfloat16", can_reshape=True, num_pages=100):
    """`layers` has each one's KV heads, head size and window."""
    shapes = {
        x[:2]: jax.eval_shape(lambda x=x: new_kv_cache(1, 16, *x[:2], dtype, "xla")) for x in set(layers)
    }
    pages = {index: shapes[layer[:2]] for index, layer in enumerate(layers)}
    layout = lay_out(pages, {i: layer[2] for i, layer in enumerate(layers)}, can_reshape, lambda _: num_pages)
    taken = [(index, place.part, place.offset) for place in layout.places.values() for index in place.buffers]
    assert len(set(taken)) == len(taken) and layout.places.keys() == pages.keys()
    for index, place in layout.places.items():
        assert (layout.windows[place.part] or np.inf) >= (layers[index][2] or np.inf)
    needed = sum(x.size * x.dtype.itemsize for page in pages.values() for x in page.buffers)
    assert needed <= layout.page_bytes <= 1.11 * needed
    return layout


GEMMA_4_31B = ([(16, 256, 1024)] * 5 + [(4, 512, None)]) * 10


@pytest.mark.parametrize(
    ("layers", "options", "windows"),
    [
        ([(8, 128, None)] * 4, {}, (None,)),
        ([(8, 128, 4096)] * 4, {}, (4096,)),
        ([(8, 64, 128), (8, 64, None)] * 12, {}, (None, 128)),
        ([(8, 64, None)] * 21 + [(8, 64, 128)] * 7, {}, (None,)),  # a part for the few would be mostly empty
        (GEMMA_4_31B, {}, (None, *[1024] * 10)),
        (GEMMA_4_31B, {"dtype": "int8"}, (None, *[1024] * 10)),
        (GEMMA_4_31B, {"can_reshape": False}, (None,)),
    ],
)
def test_layouts(layers, options, windows):
    assert layout_of(layers, **options).windows == windows


def test_a_large_pool_gets_more_buffers_so_that_int32_indexes_them():
    layers = ([(4, 256, 1024)] * 5 + [(4, 256, None)]) * 5
    small, large = layout_of(layers), layout_of(layers, num_pages=30_000)
    assert small.max_pool_pages < 30_000 <= large.max_pool_pages and len(large.windows) > 1


def hybrid(folder, kinds=("state", "full"), memory_bytes=GB, **options):
    mixed_model(folder, kinds)
    return draw_up(EngineOptions(model=folder, load_format="dummy", **options), memory_bytes=memory_bytes)


def test_the_default_slots_yield_to_the_memory_that_states_take(tmp_path):
    ample = hybrid(tmp_path, ("huge_state", "full"), 64 * GB, max_num_seqs=8)
    assert (ample.cache.state_bytes, ample.num_states) == (2**24, 24)
    tight = hybrid(tmp_path, ("huge_state", "full"), GB)
    assert (tight.batch.max_num_seqs, tight.num_states) == (8, 24)
    assert tight.batch.buckets[-1].num_seqs == 8
    assert sum(x.size * x.dtype.itemsize for x in tight.abstract_state.caches) < 0.9 * GB


@pytest.mark.parametrize(
    ("kinds", "options", "message"),
    [
        (("state", "full"), {"num_speculative_tokens": 2}, "num_speculative_tokens does not work"),
        (("full",), {"num_state_snapshots": 8}, "num_state_snapshots has no effect"),
        (("state",), {"num_state_snapshots": 2, "max_num_seqs": 4}, "at least max_num_seqs"),
        (
            ("state",),
            {"num_state_snapshots": 8, "enable_prefix_caching": False},
            "needs enable_prefix_caching",
        ),
        (("state",), {"host_cache_gb": 1}, "host_cache_gb has no effect"),
        (("state",), {"kv_cache_dtype": "int8"}, "kv_cache_dtype has no effect"),
        (
            ("huge_state",),
            {"max_num_seqs": 64},
            r"64 sequences and 64 snapshots take 2\.00 GB.*Lower max_num_seqs",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, kinds, options, message):
    with pytest.raises(ValueError, match=message):
        hybrid(tmp_path, kinds, **options)
