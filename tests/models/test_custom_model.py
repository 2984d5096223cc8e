"""`register_model`, with the model of examples/custom_model.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from examples.custom_model import CONFIG, ParallelLM
from pagejax.models import CausalLM, load_model, open_model, register_model, registry, save_checkpoint
from pagejax.models.causal_lm import flatten
from tests.models.reference import TOKEN_IDS
from tests.models.running import make_mesh, paged_logits
from tests.support.tiny import write_json


def register(folder, factory):
    register_model(folder.name, factory)
    write_json(folder / "config.json", {**CONFIG, "architectures": [folder.name]})
    return folder


def test_loads_shards_saves_and_pages_like_a_built_in_model(tmp_path):
    params = load_model(open_model(register(tmp_path, ParallelLM), "dummy")).params
    save_file({name: np.asarray(x) for name, x in flatten(params).items()}, tmp_path / "model.safetensors")
    source, ids = open_model(tmp_path), TOKEN_IDS % CONFIG["vocab"]
    dense = load_model(source)(ids[None])[0]
    np.testing.assert_allclose(paged_logits(source, ids, [20, 1, 1, 2]), dense, rtol=0, atol=1e-4)

    sharded = source.bind(make_mesh(2, 2), jnp.float32).load_params()
    assert sharded["blocks"]["1"]["up"]["kernel"].addressable_shards[0].data.shape == (64, 128)
    assert sharded["tokens"]["embedding"].is_fully_replicated
    save_checkpoint(source, sharded, tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, load_model(tmp_path / "saved").params, params)


def test_a_replaced_family_is_replaced_under_a_trainers_name_too(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_model("LlamaForCausalLM", ParallelLM)
    names = {"architectures": ["FSDPLlamaForCausalLM"], "model_type": "llama"}
    write_json(tmp_path / "config.json", CONFIG | names)
    assert isinstance(open_model(tmp_path, "dummy")._module, ParallelLM)


class WithoutLogits(ParallelLM):
    logits = CausalLM.logits


def with_extra(make_variable):
    def factory(config, rngs):
        model = ParallelLM(config, rngs)
        model.extra = make_variable(jnp.zeros(4))
        return model

    return factory


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda config, rngs: nnx.Linear(2, 2, rngs=rngs), "must subclass CausalLM"),
        (WithoutLogits, "must define logits"),
        (with_extra(nnx.BatchStat), "only nnx.Param, and extra"),
        (with_extra(lambda x: nnx.Param(x, logical_axes=("tp",))), "Unknown logical axis 'tp'"),
        (with_extra(lambda x: nnx.Param(x, logical_axes=(None, "mlp"))), "extra has the shape"),
    ],
)
def test_a_model_that_breaks_the_protocol(factory, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_model(register(tmp_path, factory), "dummy").bind(make_mesh(), jnp.float32)
