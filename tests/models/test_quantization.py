"""A model with quantised weights computes what the dequantised ones do, on any mesh and in any form."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.models import load_model, open_model
from pagejax.models.causal_lm import flatten, unflatten
from pagejax.models.loading.loader import Loader
from pagejax.models.step_form import StepForm
from pagejax.pallas_kernels.matmul.quantized.quantize import abstract_weight, quantize
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight
from tests.models.running import make_mesh
from tests.models.test_step_form import logits
from tests.models.tiers import slow
from tests.support.quantized import assert_same, dequantized
from tests.support.tiny import write_tiny_checkpoint

# By the name of the weight and its float shape. No group here divides a shard, and few divide an axis.
FORMS = {
    "blocks": lambda name, shape: abstract_weight(shape, "fp8", (24, 48), jnp.float32, activations="fp8"),
    "tensors": lambda name, shape: abstract_weight(shape, "fp8", (4096, 4096), jnp.float32),
    "ordered": lambda name, shape: abstract_weight(
        shape, "int4", (1, 48), jnp.float16, zero_points=True, order=True
    ),
    "mixed": lambda name, shape: (
        None if "k_proj" in name else abstract_weight(shape, "fp4", (1, 32), jnp.float8_e8m0fnu)
    ),
}


def stored_as(source, form_of):
    """The source of a checkpoint whose projections are stored in these forms."""
    floats, rng = flatten(load_model(source).params), np.random.default_rng(0)
    forms = {name: form_of(name, w.shape) for name, w in floats.items() if "_proj" in name and w.ndim > 1}
    forms = {name: form for name, form in forms.items() if form is not None}
    orders = {
        name: rng.random(form.order.shape).argsort().astype(np.int32) if form.order else None
        for name, form in forms.items()
    }
    rounded = functools.cache(lambda form: jax.jit(lambda w, order: quantize(w, form.replace(order=order))))
    weights = floats | {name: rounded(form)(floats[name], orders[name]) for name, form in forms.items()}

    def load(targets, seed):
        place = lambda array, target: jax.device_put(np.asarray(array), target.sharding)  # noqa: E731
        return {name: jax.tree.map(place, weights[name], target) for name, target in targets.items()}

    return dataclasses.replace(source, _loader=Loader(load, quantized=forms), _quantized=forms)


@pytest.mark.parametrize(
    ("family", "form", "mesh", "expert_parallel", "fused"),
    [
        ("qwen2", "blocks", (1, 2), False, {"qkv_proj", "gate_up_proj"}),
        slow("llama", "ordered", (1, 4), False, set()),
        slow("llama", "mixed", (1, 1), False, {"gate_up_proj"}),
        slow("mixtral", "ordered", (1, 2), False, set()),
        slow("mixtral", "blocks", (1, 2), False, {"qkv_proj", "gate_up_proj"}),
        slow("qwen3_moe", "tensors", (2, 2), True, {"qkv_proj", "gate_up_proj"}),
    ],
)
def test_the_step_computes_what_the_dequantised_weights_do(
    tmp_path, family, form, mesh, expert_parallel, fused
):
    plain = open_model(write_tiny_checkpoint(tmp_path, family, num_hidden_layers=1))
    model = stored_as(plain, FORMS[form]).bind(make_mesh(*mesh), jnp.float32, expert_parallel)
    params, step_form = model.load_params(), StepForm(model, fuse=True)
    spent = flatten(model.load_params())
    weights = step_form.load(lambda _: spent)
    assert [(w.shape, w.dtype, w.sharding) for w in weights] == [
        (a.shape, a.dtype, a.sharding) for a in step_form.abstract
    ]
    names = ".".join(flatten(step_form.module(step_form.abstract).params))
    assert {name for name in ("qkv_proj", "gate_up_proj") if name in names} == fused

    expected = jax.jit(lambda p: logits(plain._module.with_params(p)))(dequantized(params))
    np.testing.assert_allclose(jax.jit(lambda w: logits(step_form.module(w)))(weights), expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda p: logits(model.module(p)))(params), expected, atol=1e-4)
    assert_same(step_form.to_params(weights), params)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "gpt2"])
def test_projections_and_the_head_are_quantised_and_nothing_else(case_folder, family):
    model = open_model(case_folder(family)).bind(make_mesh(), jnp.bfloat16, quantization="int4")
    weights = flatten(model.abstract_params)
    kinds = {name: weight.kind for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
    head = "lm_head.weight" if family == "qwen3_moe" else "embed_tokens.weight"
    projections = [name for name in weights if "_proj" in name and not name.endswith("bias")]
    assert kinds == {head: "int8", **dict.fromkeys(projections, "int4")}
    assert all(weight.dtype == jnp.bfloat16 for weight in weights.values())


@pytest.mark.slow
def test_the_rounded_weights_do_not_depend_on_the_mesh(tmp_path):
    source = open_model(write_tiny_checkpoint(tmp_path, "gemma2", num_hidden_layers=1))
    alone = load_model(source, quantization="int4")
    model = source.bind(make_mesh(tensor=4), jnp.float32, quantization="int4")
    assert_same(params := model.load_params(), alone.params)
    explicit = jax.make_mesh((2,), ("fsdp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])

    def sharding_of(name, shape):
        return jax.NamedSharding(explicit, jax.P(*[None] * (len(shape) - 1), "fsdp"))

    assert_same(load_model(source, quantization="int4", sharding=sharding_of).params, alone.params)
    expected = jax.jit(lambda p: logits(alone.with_params(p)))(dequantized(alone.params))
    np.testing.assert_allclose(jax.jit(lambda p: logits(model.module(p)))(params), expected, atol=1e-4)


@pytest.mark.slow
def test_gradients_pass_through_quantised_weights_to_the_float_ones(tmp_path):
    model = load_model(write_tiny_checkpoint(tmp_path, "mixtral", num_hidden_layers=1), quantization="fp8")
    floats = {name: w for name, w in flatten(model.params).items() if not isinstance(w, QuantizedWeight)}

    @jax.jit
    @jax.grad
    def gradient(floats, params):
        return model.with_params(unflatten(flatten(params) | floats))(np.arange(12)[None])[..., 3].sum()

    found, expected = gradient(floats, model.params), gradient(floats, dequantized(model.params))
    assert all(np.abs(each).max() > 1e-3 for each in found.values())
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "gradient"])
def test_no_program_holds_the_whole_model_dequantised(tmp_path, transform):
    sizes = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 1024}
    source = open_model(write_tiny_checkpoint(tmp_path, **sizes))
    params = source.bind(make_mesh(), jnp.float32, quantization="int4").abstract_params

    def loss(table, params):
        module = source._module.with_params({**params, "embed_tokens": {"weight": table}})
        return module(np.arange(4)[None]).sum()

    compiled = jax.jit(transform(loss)).lower(params["embed_tokens"]["weight"], params).compile()
    float_bytes = sum(4 * np.prod(weight.shape) for weight in flatten(params).values())
    assert compiled.memory_analysis().temp_size_in_bytes < float_bytes / 4


def test_a_gradient_by_a_quantised_weight_is_refused_and_not_zero(case_folder):
    source = open_model(case_folder("llama"))
    params = source.bind(make_mesh(), jnp.float32, quantization="fp8").abstract_params
    gradient = jax.grad(lambda p: source._module.with_params(p)(np.arange(4)[None]).sum(), allow_int=True)
    with pytest.raises(TypeError, match="A quantised weight has no gradient"):
        jax.eval_shape(gradient, params)


def test_a_scheme_that_cannot_apply_is_refused_by_name(case_folder):
    with pytest.raises(ValueError, match="one of fp8, int8, int4, not 'bitsandbytes'"):
        load_model("./not-even-looked-for", quantization="bitsandbytes")
    plain = open_model(case_folder("llama"))
    with pytest.raises(ValueError, match=r"'awq', but this checkpoint is not quantised.* fp8, int8, int4"):
        plain.bind(make_mesh(), jnp.float32, quantization="awq")
    form = abstract_weight((128, 64), "int4", (1, 32), jnp.float16)
    awq = dataclasses.replace(plain, quantization="awq", _quantized={"layers.0.mlp.up_proj.weight": form})
    for name in (None, "awq", "awq_marlin", "int4"):
        weights = flatten(awq.bind(make_mesh(), jnp.float32, quantization=name).abstract_params)
        assert sum(isinstance(weight, QuantizedWeight) for weight in weights.values()) == 1
    for name in ("gptq", "fp8"):
        with pytest.raises(
            ValueError, match=f"'{name}', but this checkpoint is quantised already, to int4 by awq"
        ):
            awq.bind(make_mesh(), jnp.float32, quantization=name)


def test_a_shard_that_would_cut_a_byte_is_refused(tmp_path):
    source = open_model(write_tiny_checkpoint(tmp_path, intermediate_size=6))
    with pytest.raises(ValueError, match=r"would have 3 inputs.*tensor_parallel_size"):
        source.bind(make_mesh(tensor=2), jnp.float32, quantization="int4")
