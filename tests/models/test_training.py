"""The dense forward, as a trainer uses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from pagejax.models import load_model, open_model
from tests.models.reference import TOKEN_IDS, assert_matches_transformers
from tests.models.running import make_mesh
from tests.models.tiers import slow

BATCH = np.stack([TOKEN_IDS, TOKEN_IDS[::-1]])


def loss(model, ids):
    logprobs = jax.nn.log_softmax(model(ids))
    return -(logprobs[:, :-1] * jax.nn.one_hot(ids[:, 1:], 512)).sum() / len(TOKEN_IDS)


@pytest.mark.parametrize(
    ("family", "axis_type"), [slow("llama", AxisType.Auto), ("qwen3_moe", AxisType.Explicit)]
)
def test_gradients_on_a_trainers_own_mesh(family, axis_type, tmp_path, case_folder):
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    model = load_model(
        case_folder(family),
        sharding=lambda name, shape: jax.NamedSharding(mesh, jax.P(*["fsdp", "tp"][: len(shape)])),
    )
    ids = jax.device_put(BATCH, jax.NamedSharding(mesh, jax.P("fsdp")))
    value_and_grad = jax.jit(jax.value_and_grad(lambda params, ids: loss(model.with_params(params), ids)))
    with jax.set_mesh(mesh):
        _, grads = value_and_grad(model.params, ids)
        grads = jax.device_get(grads)
        assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(grads))

        # Along the gradient, the loss rises by its squared norm.
        def loss_after(step):
            moved = jax.tree.map(
                lambda x, g: jax.device_put(np.asarray(x) + step * g, x.sharding), model.params, grads
            )
            return float(value_and_grad(moved, ids)[0])

        norm = sum(np.square(leaf).sum() for leaf in jax.tree.leaves(grads))
        step = 2e-3 / norm
        assert (loss_after(step) - loss_after(-step)) / (2 * step) == pytest.approx(norm, rel=0.01)


@pytest.mark.slow
def test_a_bound_module_runs_eagerly_on_another_mesh(case_folder):
    model = open_model(case_folder("mixtral")).bind(make_mesh(2, 4), jnp.float32, expert_parallel=True)
    other = jax.NamedSharding(jax.make_mesh((2,), ("fsdp",), devices=jax.devices("cpu")[:2]), jax.P("fsdp"))
    logits = model.module(jax.device_put(model.load_params(), other))(TOKEN_IDS[None])
    assert_matches_transformers(np.asarray(logits)[0], "mixtral")


def test_padding_on_the_left_changes_nothing(case_folder):
    padded = np.concatenate([np.full(5, 77), TOKEN_IDS])[None]
    model = load_model(case_folder("gpt2"))
    logits, hidden = model(padded, np.arange(29)[None] >= 5, return_hidden_states=True)
    assert_matches_transformers(logits[0, 5:], "gpt2")
    assert_matches_transformers(model.logits(hidden[0, 5:]), "gpt2")


def test_float32_means_full_precision_unless_the_caller_chose(case_folder):
    model = load_model(case_folder("llama"))
    assert "HIGHEST" in str(jax.make_jaxpr(lambda ids: model(ids))(BATCH))
    with jax.default_matmul_precision("tensorfloat32"):
        assert "HIGHEST" not in str(jax.make_jaxpr(lambda ids: model(ids))(BATCH))


def test_nnx_updates_show_in_params(case_folder):
    model = load_model(case_folder("llama"))
    before = model.params
    nnx.update(model, jax.tree.map(lambda x: np.asarray(x) + 1, nnx.state(model, nnx.Param)))
    jax.tree.map(
        lambda old, new: np.testing.assert_array_equal(np.asarray(old) + 1, new), before, model.params
    )


def test_bad_arguments(case_folder):
    model = load_model(case_folder("llama"))
    with pytest.raises(ValueError, match=r"\[batch, length\]"):
        model(TOKEN_IDS)
    with pytest.raises(ValueError, match="513 tokens exceed"):
        model(np.zeros((1, 513), np.int32))
    with pytest.raises(ValueError, match="Token id 512 is outside"):
        model(np.array([[-1, 512]]), [[0, 1]])
    with pytest.raises(ValueError, match="attention_mask has the shape"):
        model(BATCH, np.ones(3))
    with pytest.raises(ValueError, match=r"lacks norm\.weight.*no place for norm\.scale"):
        model.with_params({**model.params, "norm": {"scale": np.ones(64)}})
    with pytest.raises(ValueError, match=r"norm\.weight has the shape \(3,\)"):
        model.with_params({**model.params, "norm": {"weight": np.ones(3)}})
