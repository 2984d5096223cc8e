import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax.models import add_lora, load_model, merge_lora, with_lora
from pagejax.models.lora.adapters import layers_of
from tests.models.reference import TOKEN_IDS
from tests.support.adapters import with_random_lora
from tests.support.tiny import write_tiny_checkpoint

IDS = TOKEN_IDS[None, :8]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def base(folder):
    return load_model(folder)


def loss_of(model):
    return optax.softmax_cross_entropy_with_integer_labels(model(IDS)[:, :-1], IDS[:, 1:]).mean()


def test_an_adapter_is_its_merged_weights_and_starts_as_nothing(base):
    model = with_random_lora(base, alpha=8, rank_pattern={"[qv]_proj": 2}, alpha_pattern={"0.mlp.up_proj": 3})
    scales = {name.rpartition(".")[2]: each.scale for name, each in layers_of(model).items()}
    assert (scales["q_proj"], scales["k_proj"], scales["up_proj"], len(scales)) == (4, 2, 0.75, 7)
    merged = merge_lora(model)
    assert jax.tree.structure(merged.params) == jax.tree.structure(base.params)
    np.testing.assert_allclose(model(IDS), merged(IDS), atol=1e-4)
    assert np.abs(model(IDS) - base(IDS)).max() > 1
    np.testing.assert_array_equal(with_lora(model, None)(IDS), base(IDS))
    assert not any(each.b.any() for each in layers_of(add_lora(base)).values())


@pytest.mark.parametrize("quantization", ["int4", pytest.param(None, marks=pytest.mark.slow)])
def test_only_the_adapter_trains(folder, quantization):
    base = load_model(folder, quantization=quantization)
    model = add_lora(base, 4, target_modules=["v_proj", "down_proj"])
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(10)]
    assert losses[-1] < losses[0] - 1
    jax.tree.map(np.testing.assert_array_equal, with_lora(model, None).params, base.params)


@pytest.mark.slow
def test_the_adapter_alone_is_a_tree_for_jax_grad_on_a_mesh(folder):
    mesh = jax.make_mesh((2,), ("fsdp",))
    sharded = load_model(folder, dtype=jnp.bfloat16, sharding=NamedSharding(mesh, P("fsdp")))
    adapter = nnx.state(add_lora(sharded), nnx.LoRAParam)
    grads = jax.jit(jax.grad(lambda adapter, model: loss_of(with_lora(model, adapter))))(adapter, sharded)
    for name, (_, b, *_) in layers_of(adapter).items():
        assert (b.dtype, b.sharding.spec) == (jnp.float32, P(None, "fsdp"))
        assert np.asarray(layers_of(grads)[name].b).any()


def test_a_model_that_qwix_has_marked_is_refused(base):
    marked = nnx.clone(base)
    marked.qwix_path = ()
    with pytest.raises(ValueError, match=r"qwix .*add_lora"):
        marked(np.int32([[1, 2]]))


def test_flaxs_own_wrapper_works_and_is_an_adapter_like_ours(base):
    model = nnx.clone(base)
    mlp, ones = model.layers[0].mlp, nnx.initializers.constant(0.1)
    mlp.up_proj = nnx.LoRA(64, 2, 128, base_module=mlp.up_proj, b_initializer=ones, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(model(IDS), merge_lora(model)(IDS), atol=1e-4)
    assert np.abs(model(IDS) - base(IDS)).max() > 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, "'lm_head' in target_modules matches no layer"),
        ({"target_modules": []}, "matches no layer"),
        ({"target_modules": "(q"}, r"'\(q' is no regular expression"),
        ({"rank": 0}, "rank must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"rank_pattern": {"proj": 2}}, "'proj' in rank_pattern matches none"),
    ],
)
def test_bad_options_are_named(base, options, message):
    with pytest.raises(ValueError, match=message):
        add_lora(base, **options)


def test_what_is_no_adapter_for_this_model_is_refused(base, folder, case_folder):
    model = add_lora(base)
    adapter = nnx.state(model, nnx.LoRAParam)
    for call, message in [
        (lambda: add_lora(model), "has an adapter already"),
        (lambda: with_lora(base, nnx.to_pure_dict(adapter)), "lost the adapter's alpha"),
        (lambda: with_lora(base, nnx.State(nnx.to_pure_dict(adapter))), "lost its metadata"),
        (lambda: with_lora(base, nnx.state(base)), "no adapter in this"),
        (lambda: with_lora(load_model(case_folder("gpt2")), adapter), "trained for this model"),
        (lambda: merge_lora(add_lora(load_model(folder, quantization="int4"))), "is quantised"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
