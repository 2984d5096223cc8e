"""S8 for every kind of cache, in the real engine: it gives the tokens of the dense forward."""

from tests.support.engines import assert_greedy, generate, greedy, prompt, small_llm
from tests.support.mixed_model import mixed_model


def test_every_kind_of_cache_follows_the_dense_forward(tmp_path):
    model = mixed_model(tmp_path)
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2, "max_num_seqs": 1}
    llm = small_llm(tmp_path, params=model.params, skip_tokenizer_init=True, **sizes)
    assert_greedy(model, generate(llm, [prompt(seed, 20 + seed) for seed in range(3)], greedy(12)), 12)
