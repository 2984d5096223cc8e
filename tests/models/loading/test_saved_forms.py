"""Format version 2: quantised weights are saved packed, and open on any mesh."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags

from pagejax.models import load_model, open_model, save_checkpoint
from pagejax.models.causal_lm import flatten, unflatten
from pagejax.pallas_kernels.matmul.quantized.quantize import abstract_weight
from pagejax.runtime.cli import convert
from tests.models.reference import FIXTURES, VERSION_1_CONFIG
from tests.models.running import make_mesh
from tests.support.quantized import assert_same
from tests.support.tiny import write_json, write_tiny_checkpoint

# Between them, every kind and every optional part. The groups of the first straddle the shards.
FORMS = {
    "layers.0.self_attn.o_proj.weight": {"kind": "int4", "group_shape": (1, 6), "scale_dtype": jnp.float16}
    | {"zero_points": True, "order": True},
    "layers.1.mlp.experts.up_proj": {"kind": "fp4", "group_shape": (1, 8), "scale_dtype": jnp.float8_e8m0fnu},
    "layers.1.mlp.experts.down_proj": {"kind": "fp8", "group_shape": (4, 2), "scale_dtype": jnp.float32}
    | {"activations": "fp8", "activation_group": 2},
    "embed_tokens.weight": {"kind": "int8", "group_shape": (1, 4096), "scale_dtype": jnp.bfloat16}
    | {"activations": "int8", "input_scale": True},
}


def packed_params(source):
    def count(leaf):
        return (np.arange(leaf.size) % 7 + 1).reshape(leaf.shape).astype(leaf.dtype)

    weights = flatten(load_model(source).params)
    for name, form in FORMS.items():
        weights[name] = jax.tree.map(count, abstract_weight(weights[name].shape, **form))
    return unflatten(weights)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return open_model(
        write_tiny_checkpoint(tmp_path_factory.mktemp("float"), "qwen3_moe", **VERSION_1_CONFIG)
    )


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    save_checkpoint(source, packed_params(source), folder := tmp_path_factory.mktemp("saved"))
    return folder


def manifest_of(folder):
    return json.loads((folder / "pagejax.json").read_text())


def test_every_form_comes_back_on_another_mesh(source, saved):
    assert manifest_of(saved)["format_version"] == 2
    model = open_model(saved).bind(make_mesh(tensor=2), jnp.float32)
    assert_same(params := model.load_params(), packed_params(source))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, [params, model.abstract_params])
    assert shardings[0] == shardings[1]


def test_version_2_loads_for_good(source):
    """Never regenerate this fixture: it stands for the folders that users already have."""
    assert_same(load_model(FIXTURES / "checkpoint_v2").params, packed_params(source))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "int3"}, "entry for embed_tokens.weight"),
        ({"group_shape": [0, 8]}, "entry for embed_tokens.weight"),
        ({"scale_dtype": "float7"}, "entry for embed_tokens.weight"),
        ({"rotation": True}, "entry for embed_tokens.weight"),
        ({"kind": "fp8"}, "embed_tokens.weight.values is int8, but pagejax.json says float8"),
        ({"input_scale": False}, "no place for embed_tokens.weight.input_scale"),
        ({"group_shape": [1, 2]}, "embed_tokens.weight.scales has the shape"),
    ],
)
def test_a_form_that_is_not_the_arrays_is_refused(change, message, saved):
    manifest = manifest_of(saved)
    manifest["quantized"]["embed_tokens.weight"] |= change
    original = manifest_of(saved)
    try:
        write_json(saved / "pagejax.json", manifest)
        with pytest.raises(ValueError, match=message):
            load_model(saved)
    finally:
        write_json(saved / "pagejax.json", original)


def test_what_could_not_be_loaded_is_not_saved(source, tmp_path):
    weights, router = flatten(packed_params(source)), "layers.1.mlp.router.weight"
    form = abstract_weight(weights[router].shape, "int8", (1, 4096), jnp.float32)
    with pytest.raises(ValueError, match=f"{router} is quantised, but the model needs it as an array"):
        save_checkpoint(source, unflatten(weights | {router: form}), tmp_path)
    regrouped = {"embed_tokens.weight": weights["embed_tokens.weight"].replace(group_shape=(1, 2))}
    with pytest.raises(ValueError, match=r"embed_tokens\.weight does not have the arrays"):
        save_checkpoint(source, unflatten(weights | regrouped), tmp_path)


@pytest.mark.slow
def test_convert_quantises_once(source, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command chooses JAX's platform

    def run(model, output, *more):
        convert.define_flags(values := flags.FlagValues())
        convert.run(values, values(["pagejax", str(model), f"--output={tmp_path / output}", *more])[1:])
        return tmp_path / output

    once = run(FIXTURES / "checkpoint_v1", "once", "--quantization=fp8")
    assert_same(load_model(once).params, load_model(source, quantization="fp8").params)
    with pytest.raises(ValueError, match="quantised already, to fp8"):
        run(once, "twice", "--quantization=int4")
