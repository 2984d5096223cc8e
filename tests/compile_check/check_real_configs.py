"""The step of each recent family on an H100, from the config.json of its published models."""

import dataclasses
import os

import pytest

from tests.compile_check import hlo, shapes
from tests.compile_check.check_steps import across_ranks, check_step
from tests.compile_check.targets import GIB, H100, TARGETS
from tests.support.real_configs import DEEPSEEK_V3, REAL_CONFIGS, cut

pytestmark = pytest.mark.skipif(H100 not in TARGETS, reason="compiles for an H100")

# An H100 with more memory, of which the binary takes 95%.
H200 = dataclasses.replace(H100, memory_bytes=int(0.95 * 143771 * 2**20))
# Lowering finds a size that a kernel cannot take. Compiling takes several times as long.
IN_FULL = bool(os.environ.get("COMPILE_CHECK_IN_FULL"))
COMPILED = ("gemma4_26b_a4b", "gpt_oss_20b")


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_each_kind_of_layer_of_a_published_model(tmp_path, name):
    engine = shapes.blueprint(tmp_path, cut(*REAL_CONFIGS[name]), H100, dtype="bfloat16")
    if IN_FULL or name in COMPILED:
        check_step(engine, engine.batch.buckets[-1], H100)
    else:
        assert "paged_prefill" in shapes.lower_step(engine, engine.batch.buckets[-1]).as_text()


def test_the_prefill_that_skips_the_layers_with_shared_kv(tmp_path):
    engine = shapes.blueprint(tmp_path, cut(*REAL_CONFIGS["gemma4_e2b"]), H100, dtype="bfloat16")
    bucket = engine.batch.bucket_for(2048, decode_only=False)
    assert bucket.last_only
    check_step(engine, bucket, H100)


def test_deepseek_v3_in_fp8_fits_eight_h200s(tmp_path):
    layout = {"data_parallel_size": 8, "enable_expert_parallel": True}
    whole = engine = shapes.blueprint(tmp_path, DEEPSEEK_V3, H200, **layout)
    assert whole.pool.max_model_len == 163840
    # A device has an eighth of the experts' 654 billion bytes, and its rank's own copy of the rest.
    assert hlo.bytes_per_device(whole.step_form.abstract) < 654e9 / 8 + 21e9
    num_tokens = whole.pool.num_pages * whole.cache.page_size
    assert hlo.bytes_per_device(whole.abstract_state.caches) == pytest.approx(num_tokens * 61 * 576 * 2, 0.01)

    if not IN_FULL:  # layers reuse each other's temporaries, so a few show the peak of all
        few = cut(DEEPSEEK_V3, (0, 3, 4))
        engine = shapes.blueprint(tmp_path, few, H200, num_pages=whole.pool.num_pages, **layout)
    compiled = check_step(engine, engine.batch.buckets[-1], H200)
    assert across_ranks(compiled, engine)

    def held(engine):
        return hlo.bytes_per_device(
            (engine.step_form.abstract, engine.abstract_state, engine.abstract_tables)
        )

    peak = (
        hlo.peak_bytes(compiled) + hlo.bytes_per_device(engine.abstract_tables) + held(whole) - held(engine)
    )
    print(f"All 61 layers: {peak / GIB:.1f} GiB a device, with {num_tokens} tokens of cache on each rank")
    assert peak <= whole.options.gpu_memory_utilization * H200.memory_bytes
