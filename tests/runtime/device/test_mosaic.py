"""The engine on the mosaic backend, which needs a newer JAX than the other tests do."""

import numpy as np
import pytest

from pagejax.models import load_model
from pagejax.pallas_kernels.gpu import why_unusable
from tests.support.engines import generate, greedy, log_softmax, output_logits, prompt, small_llm
from tests.support.tiny import write_tiny_checkpoint

REFUSAL = why_unusable("mosaic")


@pytest.mark.skipif(not REFUSAL, reason="this JAX has the backend")
def test_an_older_jax_is_named_as_the_cause(folder):
    with pytest.raises(ValueError, match=r"mosaic backend needs jax 0\.11\.2 or later.*Upgrade jax"):
        small_llm(folder, attention_backend="mosaic")


def test_it_is_not_interpreted_on_several_devices(folder):
    with pytest.raises(ValueError, match="interpreter serves one device"):
        small_llm(folder, attention_backend="mosaic", interpret=True, data_parallel_size=2)


@pytest.mark.slow
@pytest.mark.skipif(bool(REFUSAL), reason=REFUSAL or "")
def test_chunks_and_decodes_follow_the_dense_model(tmp_path):
    """Gemma 2 has a soft cap, and a window in every other layer."""
    folder = write_tiny_checkpoint(tmp_path, "gemma2", num_attention_heads=2, num_key_value_heads=1)
    sizes = {"page_size": 16, "num_pages": 8, "max_num_seqs": 2}
    llm = small_llm(folder, attention_backend="mosaic", dtype="float16", **sizes)
    dense = load_model(folder)
    for output in generate(llm, [prompt(0, 30), prompt(1, 5)], greedy(4, logprobs=0)):
        sample = output.outputs[0]
        expected = log_softmax(output_logits(dense, output))[np.arange(4), sample.token_ids]
        logprobs = [
            step[token].logprob for step, token in zip(sample.logprobs, sample.token_ids, strict=True)
        ]
        np.testing.assert_allclose(logprobs, expected, rtol=0, atol=0.02)  # the model is float16 throughout
