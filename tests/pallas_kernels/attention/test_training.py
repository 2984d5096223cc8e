"""The attention that training uses, against a softmax over the whole matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels.attention.training import fused
from pagejax.pallas_kernels.attention.training.api import causal_attention, padding_last
from pagejax.pallas_kernels.attention.training.blockwise import Places, Scoring

LENGTH = 601  # three blocks, the last one short


def make_places(*rows):
    """Each row lists the lengths of its sequences. A negative one is padding."""
    sequences, offsets = [], []
    for row in rows:
        sequences.append(np.concatenate([np.full(abs(n), -1 if n < 0 else i) for i, n in enumerate(row)]))
        offsets.append(np.concatenate([np.arange(abs(n)) * (n > 0) for n in row]))
    return Places(np.int32(sequences), np.int32(offsets))


PACKED = make_places([-7, 300, 1, 293], [40, 550, -11])
PADDED = make_places([-90, 511], [590, -11])


def whole_matrix(q, k, v, sinks, places, scoring):
    q, k, v = (jnp.repeat(x.astype(jnp.float32), q.shape[2] // x.shape[2], axis=2) for x in (q, k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") * scoring.scale
    scores = jnp.tanh(scores / scoring.soft_cap) * scoring.soft_cap if scoring.soft_cap else scores
    distance = places.offsets[:, :, None] - places.offsets[:, None]
    visible = (distance >= 0) & (distance < (scoring.window or LENGTH))
    visible = visible & (places.sequences[:, :, None] == places.sequences[:, None])
    weights = jnp.where(visible[:, None], jnp.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
    return jnp.einsum("bhqk,bkhd->bqhd", weights / total, v, precision="highest")


def check(attention, places, scoring, *, sinks=False, dtype="float32", widths=(16, 16), tolerance=2e-5):
    """The outputs, and the gradient by every input."""
    random = np.random.default_rng(0)
    shapes = [(4, widths[0]), (2, widths[0]), (2, widths[1]), (4, widths[1])]
    *inputs, weights = (jnp.asarray(random.normal(size=(2, LENGTH, *shape)), dtype) for shape in shapes)
    inputs.append(jnp.linspace(-1, 4, 4) if sinks else None)

    @functools.partial(jax.jit, static_argnums=0)  # XLA is slow to fold constants, so nothing is one
    def results(function, inputs, weights, places):
        def live(*inputs):
            out = function(*inputs, places, scoring)
            return jnp.where(places.sequences[..., None, None] >= 0, out, 0).astype(jnp.float32)

        out, backward = jax.vjp(live, *inputs)
        return jax.tree.leaves((out, backward(weights.astype(jnp.float32))))

    found, wanted = (results(each, inputs, weights, places) for each in (attention, whole_matrix))
    for one, other in zip(found, wanted, strict=True):
        one, other = np.asarray(one, np.float32), np.asarray(other, np.float32)
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max())


def entry(is_packed, platform="cpu"):
    def attention(q, k, v, sinks, places, scoring):
        return causal_attention(q, k, v, places, sinks, scoring, is_packed, platform)

    return attention


def test_every_feature_at_once():
    scoring = Scoring(0.3, 270, 3.0)
    check(entry(True), PACKED, scoring, sinks=True, widths=(24, 16))


@pytest.mark.slow
def test_bfloat16_on_this_machines_own_kernel():
    """cuDNN's on a GPU, and splash on a TPU."""
    attention, scoring = entry(False, jax.default_backend()), Scoring(0.1, 100, None)
    check(attention, PADDED, scoring, dtype="bfloat16", widths=(64, 64), tolerance=0.02)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    x, direction = np.random.default_rng(0).normal(size=(2, 2, LENGTH, 2, 8)).astype(np.float32)
    scoring = Scoring(0.2, None, None)

    def curvature(attention):
        def loss(x, places):
            out = attention(x, 0.5 * x, x, None, places, scoring)
            return jnp.where(places.sequences[..., None, None] >= 0, jnp.square(out), 0).sum()

        along = jax.jit(lambda x, dx, places: jax.jvp(lambda x: jax.grad(loss)(x, places), (x,), (dx,))[1])
        return along(x, direction, PACKED)

    np.testing.assert_allclose(curvature(entry(True)), curvature(whole_matrix), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_what_cudnn_is_asked_for():
    """JAX's own XLA implementation takes the same arguments."""
    scoring = Scoring(0.3, 100, None)

    def attention(q, k, v, _, places, scoring):
        return padding_last(lambda q, k, v, _: fused.cudnn(q, k, v, scoring, "xla"), q, k, v, places)

    check(attention, PADDED, scoring)


def test_jax_accepts_cudnns_gradient_at_an_odd_length(monkeypatch):
    """JAX checks the shapes as it traces, which needs no card once it believes in one."""
    for name, answer in {"check_cudnn_version": 91000, "check_compute_capability": True}.items():
        monkeypatch.setattr(f"jax._src.cudnn.fused_attention_stablehlo.{name}", lambda *_, a=answer: a)
    x = jax.ShapeDtypeStruct((2, LENGTH, 2, 64), jnp.bfloat16)
    gradient = jax.grad(lambda x: fused.cudnn(x, x, x, Scoring(0.1, 100, None)).sum().astype(jnp.float32))
    assert jax.eval_shape(gradient, x).shape == x.shape


@pytest.mark.slow
def test_splash_interpreted():
    scoring = Scoring(0.1, 270, 3.0)

    def attention(q, k, v, sinks, places, scoring):
        kernel = functools.partial(fused.splash_attention, sinks=sinks, scoring=scoring, interpret=True)
        return padding_last(kernel, q, k, v, places)

    check(attention, PACKED, scoring, sinks=True, dtype="bfloat16", widths=(64, 64), tolerance=0.02)


@pytest.mark.slow
def test_splash_lowers_for_a_mesh_of_tpus():
    mesh = jax.make_mesh((2,), ("fsdp",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = jax.ShapeDtypeStruct(
        (2, LENGTH, 2, 128), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("fsdp"))
    )
    attention = functools.partial(entry(True, "tpu"), places=PACKED, scoring=Scoring(0.1, None, None))
    gradient = jax.jit(jax.grad(lambda x: attention(x, x, x, None).astype(jnp.float32).sum()))
    assert gradient.trace(x).lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 3
