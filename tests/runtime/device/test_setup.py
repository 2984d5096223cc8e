"""What is chosen before any memory is allocated."""

import json
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from pagejax import register_model
from pagejax.models import CausalLM, ModelShape
from pagejax.models.layer_cache import PagedKV
from pagejax.runtime.device.setup import memory, startup
from pagejax.runtime.device.setup.blueprint import draw_up
from pagejax.runtime.device.setup.target import auto_dtype
from pagejax.runtime.values.options import EngineOptions
from tests.support.engines import assert_greedy, generate, greedy, prompt, small_llm

UNEVEN = (
    PagedKV(num_kv_heads=4, head_dim=16),
    PagedKV(num_kv_heads=1, head_dim=32),
    PagedKV(num_kv_heads=4, head_dim=16),
)


class UnevenLM(CausalLM):
    layer_caches = UNEVEN

    def __init__(self, config, rngs):
        sizes = {
            "num_heads": 4,
            "num_kv_heads": 4,
            "head_dim": 16,
            "hidden_size": 32,
            "activation_width": 256,
        }
        self.shape = ModelShape(num_layers=3, vocab_size=256, max_model_len=128, **sizes)
        self.tokens, self.head = nnx.Embed(256, 32, rngs=rngs), nnx.Linear(32, 256, rngs=rngs)
        self.qkv = nnx.List(
            [nnx.Linear(32, (4 + 2 * c.num_kv_heads) * c.head_dim, rngs=rngs) for c in UNEVEN]
        )
        self.out = nnx.List([nnx.Linear(4 * c.head_dim, 32, rngs=rngs) for c in UNEVEN])

    def hidden_states(self, token_ids, positions, attend):
        assert attend in {attend}  # a model may key a cache on it, as on the plain function that it once was
        x = 6 * self.tokens(token_ids) + jnp.sin(positions[:, None] * jnp.arange(32))
        for layer, cache in enumerate(UNEVEN):
            heads = self.qkv[layer](x).reshape(len(x), -1, cache.head_dim)
            attended = attend(layer, *jnp.split(heads, [4, 4 + cache.num_kv_heads], axis=1))
            x += 3 * self.out[layer](attended.reshape(len(x), -1))
        return x

    def logits(self, hidden):
        return self.head(hidden)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    register_model("UnevenLM", UnevenLM)
    folder = tmp_path_factory.mktemp("uneven")
    (folder / "config.json").write_text(json.dumps({"architectures": ["UnevenLM"]}))
    return folder


def test_a_page_costs_what_the_layers_keep(uneven):
    blueprint = draw_up(EngineOptions(model=uneven, load_format="dummy", page_size=4, num_pages=10))
    assert blueprint.cache.page_bytes == 4 * 2 * (4 * 16 + 1 * 32 + 4 * 16) * 4
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(blueprint.abstract_state.caches))
    assert held == 10 * blueprint.cache.page_bytes
    startup.check_kernel(blueprint)


@pytest.mark.slow
def test_layers_that_cache_differently_run_sharded_and_through_the_host_tier(uneven):
    model = UnevenLM({}, nnx.Rngs(0))
    sizes = {
        "num_pages": 8,
        "max_num_seqs": 1,
        "host_cache_gb": 0.001,
        "tensor_parallel_size": min(2, jax.device_count()),
    }
    llm = small_llm(uneven, params=model.params, skip_tokenizer_init=True, dtype="float32", **sizes)
    outputs = [generate(llm, prompt(seed, 25), greedy(6))[0] for seed in (1, 2, 1)]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 24]
    assert_greedy(model, outputs, 6)


def test_a_model_of_ones_own_is_not_fused(uneven):
    with pytest.raises(ValueError, match="fuse_weights is for the built-in"):
        draw_up(EngineOptions(model=uneven, load_format="dummy", fuse_weights=True))


def test_a_float16_checkpoint_runs_in_bfloat16_on_a_tpu_alone(caplog):
    with caplog.at_level(logging.INFO, "pagejax"):
        chosen = [auto_dtype(platform, jnp.dtype("float16")).name for platform in ("cpu", "gpu", "tpu")]
    assert chosen == ["float32", "float16", "bfloat16"]
    assert caplog.text.count("runs in bfloat16") == 1


@pytest.mark.parametrize(
    ("device", "extra"),
    [("nvidia0", "cuda"), ("accel0", "tpu"), ("vfio/0", "tpu"), ("vfio/vfio", None), ("nvidiactl", None)],
)
def test_an_idle_accelerator_is_pointed_out(tmp_path, monkeypatch, device, extra):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    moved = {name: [f"{tmp_path}{p}" for p in patterns] for name, patterns in startup._DEVICE_FILES.items()}
    monkeypatch.setattr(startup, "_DEVICE_FILES", moved)
    assert startup.unused_accelerator_warning("cpu") is None
    (path := Path(tmp_path, "dev", device)).parent.mkdir(parents=True)
    path.touch()
    warning = startup.unused_accelerator_warning("cpu")
    assert f"pip install '.[{extra}]'" in warning if extra else warning is None
    assert startup.unused_accelerator_warning("gpu") is None


@pytest.mark.parametrize(
    ("weights_gb", "options", "is_advised"),
    [(57, {}, True), (50, {"num_pages": 2**20}, True), (70, {}, False)],
    ids=["30B", "many pages", "too large for the card"],
)
def test_a_model_that_fits_the_card_but_not_jaxs_share_is_told_the_cure(
    folder, monkeypatch, weights_gb, options, is_advised
):
    for name in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    blueprint = draw_up(EngineOptions(model=folder, dtype="float32"))

    def size(fraction):
        taken = {"weights": weights_gb * memory.GB}
        budget = memory.Budget(
            EngineOptions(model=folder, **options), "gpu", int(fraction * 79 * memory.GB), taken
        )
        return memory.size_pool(budget, blueprint.cache, blueprint.batch, 512)

    with pytest.raises(ValueError, match="does not fit") as caught:
        size(0.75)
    assert ("XLA_PYTHON_CLIENT_MEM_FRACTION=0.95" in str(caught.value)) == is_advised
    assert not is_advised or size(0.95).max_model_len == 512
