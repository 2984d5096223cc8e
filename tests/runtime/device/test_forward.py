"""What the step tells a model beyond its tokens."""

import jax

from benchmarks.device.experts import recorded_group_sizes
from pagejax.models import load_model
from tests.support.engines import assert_greedy, generate, greedy, prompt, small_llm
from tests.support.tiny import write_tiny_checkpoint


def test_padding_reads_no_expert(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, "qwen3_moe")
    model = load_model(folder)
    with recorded_group_sizes() as sizes:
        outputs = generate(small_llm(folder), [prompt(0, 5)], greedy(1))  # 5 tokens in a bucket of 16
        jax.effects_barrier()
    per_token = next(layer.experts.per_token for layer in model.config.layers if layer.experts)
    assert {rows.sum() for rows in sizes} == {5 * per_token}
    assert_greedy(model, outputs, 1)
