"""Tensor, data and expert parallelism change where things are, and not the answer."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.models import open_model
from pagejax.models.causal_lm import flatten
from tests.models.reference import TOKEN_IDS, assert_matches_transformers
from tests.models.running import make_mesh
from tests.models.tiers import slow
from tests.support.tiny import write_tiny_checkpoint


def compile_step(model, mesh):
    """Each rank runs one sequence, with attention on its own shard."""
    heads, tokens = jax.P("data", "tensor"), jax.NamedSharding(mesh, jax.P("data"))

    def attend(layer, q, k, v, *, scale, sliding_window, soft_cap):
        def on_shard(q, k, v):
            window = sliding_window and (sliding_window - 1, 0)
            return jax.nn.dot_product_attention(
                q, k, v, scale=scale, is_causal=True, local_window_size=window
            )

        k, v = (jnp.repeat(x, max(mesh.shape["tensor"] // x.shape[1], 1), axis=1) for x in (k, v))
        return jax.shard_map(on_shard, mesh=mesh, in_specs=heads, out_specs=heads)(q, k, v)

    def step(params, ids):
        module = model.module(params)
        positions = jax.lax.with_sharding_constraint(jnp.arange(len(ids)) % len(TOKEN_IDS), tokens)
        return module.logits(module.hidden_states(ids, positions, attend))

    ids = jax.ShapeDtypeStruct((mesh.shape["data"] * len(TOKEN_IDS),), jnp.int32, sharding=tokens)
    return jax.jit(step).lower(model.abstract_params, ids).compile()


def collectives(compiled):
    return re.findall(
        r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\(", compiled.as_text()
    )


@pytest.mark.parametrize(
    ("case", "data", "tensor", "expert_parallel", "expected"),
    [
        slow("llama", 2, 1, False, []),
        ("linear_rope_biased_tied", 2, 4, False, ["all-reduce"] * 5),  # the embedding, and two a layer
        ("qwen3", 1, 8, False, ["all-reduce"] * 5),  # more shards than KV heads
        slow("gpt2_odd_vocabulary", 2, 2, False, ["all-reduce"] * 4),
        slow("mixtral", 2, 2, False, ["all-reduce"] * 5),
        slow("mixtral", 4, 1, True, None),
        ("qwen3_moe", 2, 4, True, None),
    ],
)
def test_same_logits_and_only_the_needed_collectives(
    case, data, tensor, expert_parallel, expected, case_folder
):
    mesh = make_mesh(data, tensor)
    model = open_model(case_folder(case)).bind(mesh, jnp.float32, expert_parallel)
    step = compile_step(model, mesh)
    others = np.random.RandomState(1).randint(0, 500, (data - 1) * len(TOKEN_IDS))
    logits = step(model.load_params(), np.concatenate([others, TOKEN_IDS]).astype(np.int32))
    assert_matches_transformers(np.asarray(logits)[-len(TOKEN_IDS) :], case)
    assert step.as_text().count(" cosine(") <= 1  # rope's angles are computed once, not in each layer
    if expert_parallel:  # only tokens are gathered
        gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", step.as_text())
        assert {shape.split(",")[0] for shape in gathered} == {str(data * len(TOKEN_IDS))}
    else:
        assert collectives(step) == expected


def shard_shapes(model):
    return {name: x.addressable_shards[0].data.shape for name, x in flatten(model.load_params()).items()}


def test_each_device_holds_only_its_shard(case_folder):
    source = open_model(case_folder("qwen3_moe"))
    shapes = shard_shapes(source.bind(make_mesh(2, 4), "bfloat16"))
    assert shapes["embed_tokens.weight"] == shapes["lm_head.weight"] == (128, 64)
    assert shapes["layers.0.self_attn.k_proj.weight"] == (16, 64)
    assert shapes["layers.0.self_attn.o_proj.weight"] == (64, 32)
    assert shapes["layers.0.mlp.experts.up_proj"] == (8, 64, 8)
    shapes = shard_shapes(source.bind(make_mesh(2, 4), "bfloat16", expert_parallel=True))
    assert shapes["layers.0.mlp.experts.up_proj"] == (1, 64, 32)
    assert shard_shapes(source.bind(make_mesh(1, 8), "bfloat16"))["layers.0.self_attn.k_proj.weight"] == (
        64,
        64,
    )


def test_dummy_weights_depend_on_the_seed_and_not_on_the_mesh(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, head_dim=8, intermediate_size=64, num_key_value_heads=8)
    (folder / "model.safetensors").unlink()
    source = open_model(folder, "dummy")
    one, many = (source.bind(mesh, jnp.float32) for mesh in (make_mesh(), make_mesh(2, 2)))
    params = one.load_params(seed=3)
    jax.tree.map(np.testing.assert_array_equal, params, many.load_params(seed=3))
    assert not np.array_equal(params["lm_head"]["weight"], one.load_params(seed=4)["lm_head"]["weight"])
    assert not np.array_equal(params["lm_head"]["weight"], params["embed_tokens"]["weight"])
    assert 0.5 < np.std(np.asarray(one.module(params)(TOKEN_IDS[None]))) < 2


@pytest.mark.parametrize(
    ("family", "overrides", "mesh", "expert_parallel", "message"),
    [
        ("llama", {}, (1, 3), False, r"heads \(8\).* can be 1, 2, 4, 8\."),
        (
            "llama",
            {"num_attention_heads": 9, "num_key_value_heads": 3},
            (1, 3),
            False,
            r"mlp \(128\).* can be 1\.",
        ),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}, (1, 2), False, r"kv_heads \(3\)"),
        ("mixtral", {"num_local_experts": 4}, (2, 4), True, r"experts \(4\).* can be 1, 2\."),
        ("mixtral", {}, (3, 1), True, "must divide the number of experts"),
        ("llama", {}, (2, 1), True, "this model is dense"),
    ],
)
def test_sizes_that_cannot_divide(family, overrides, mesh, expert_parallel, message, tmp_path):
    source = open_model(write_tiny_checkpoint(tmp_path, family, **overrides))
    with pytest.raises(ValueError, match=message):
        source.bind(make_mesh(*mesh), jnp.float32, expert_parallel)
