"""The step's form of the weights computes what the params do, and gives them back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.models import open_model
from pagejax.models.causal_lm import flatten
from pagejax.models.step_form import StepForm
from tests.models.running import make_mesh
from tests.models.tiers import slow
from tests.support.tiny import write_tiny_checkpoint


def logits(module):
    def attend(layer, q, k, v, **options):
        return q * jnp.repeat(k - 2 * v, q.shape[1] // k.shape[1], axis=1)  # tells all three apart

    return module.logits(module.hidden_states(jnp.arange(4), jnp.arange(4), attend))


@pytest.mark.parametrize(
    ("family", "tensor", "fewer_per_layer"),
    [("qwen2", 2, 5), slow("qwen3_moe", 2, 3), slow("gpt2", 1, 4)],
)
def test_fusing_changes_no_logit_and_no_param(tmp_path, family, tensor, fewer_per_layer):
    source = open_model(write_tiny_checkpoint(tmp_path, family))
    model = source.bind(make_mesh(tensor=tensor), jnp.float32)
    params, form = model.load_params(), StepForm(model, fuse=True)
    spent, unread = {}, flatten(model.load_params())

    def read(names):
        assert all(array.is_deleted() for array in spent.values())  # so these can take their room
        spent.update({name: unread.pop(name) for name in names})
        return spent

    weights = form.load(read)
    assert not unread
    assert len(jax.tree.leaves(params)) - len(weights) == fewer_per_layer * source.shape.num_layers
    assert sum(leaf.is_deleted() for leaf in jax.tree.leaves(spent)) == len(form.copied)
    assert [(w.shape, w.sharding) for w in weights] == [(a.shape, a.sharding) for a in form.abstract]

    fused = jax.jit(lambda weights: logits(form.module(weights)))(weights)
    np.testing.assert_allclose(fused, jax.jit(lambda p: logits(model.module(p)))(params), atol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, form.to_params(weights), params)
