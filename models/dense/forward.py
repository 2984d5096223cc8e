"""Runs a module over a batch, and gives one kind of result."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec

from pagejax.models.dense.context import DenseContext
from pagejax.models.dense.lifting import is_captured, run_split
from pagejax.models.dense.rows import Rows
from pagejax.models.sharding import MeshLayout

_FLOATS = ("float64", "float32", "bfloat16", "float16")
_LOGITS_AT_ONCE = 2**24  # 64 MiB
_LEAST_TOKENS_AT_ONCE = 256  # with fewer, reading the head would take longer than the product


class Pass(NamedTuple):
    """What a run through the layers leaves."""

    module: Any
    rows: Rows
    context: DenseContext
    hidden: jax.Array  # [batch, length, hidden], after the final norm


Result = Callable[..., Any]  # of a Pass and further arguments: arrays that start with the batch


def dense_forward(model: Any, rows: Rows, remat: bool, result: Result, *arguments: Any) -> Any:
    length = min(rows.token_ids.shape[1], model.shape.max_model_len)
    # Unwrapped, or `nnx.capture` would record these modules as outputs.
    module = inspect.unwrap(type(model).with_context)(model, length)
    module = inspect.unwrap(type(model).with_layout)(module, MeshLayout())
    module.origin = None  # so that a policy and its reference share one program
    graph, state = nnx.split(module)
    # As in the engine, float32 means full precision on accelerators too, unless the caller chose one.
    weights = [each.get_value() for _, each in nnx.to_flat_state(state) if isinstance(each, nnx.Param)]
    is_float32 = all(weight.dtype == jnp.float32 for weight in weights)
    precision = jax.default_matmul_precision.value or ("highest" if is_float32 else None)
    run, remat = (_run, False) if is_captured(model) else (_run_compiled, remat)
    with jax.default_matmul_precision(precision):
        out, changed = run(graph, result, remat, state, rows, arguments)
    nnx.update(model, changed)
    return out


def _run(graph: nnx.GraphDef[Any], result: Result, remat: bool, *inputs: Any) -> Any:
    def forward(state: Any, rows: Rows, arguments: Any) -> Any:
        return run_split(
            graph, state, lambda module: result(_through_layers(module, rows, remat), *arguments)
        )

    state, rows, _ = inputs
    arrays = [leaf for leaf in jax.tree.leaves((state, rows)) if isinstance(leaf, jax.Array)]
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return forward(*inputs)
    # Explicit axes, the default of `jax.make_mesh`, would ask every product for its output's sharding.
    spec = jax.typeof(rows.token_ids if rows.inputs_embeds is None else rows.inputs_embeds).sharding.spec
    spec = PartitionSpec(*spec[: 1 if result in OF_NEXT_TOKENS else 2])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(forward, out_sharding=(spec, PartitionSpec()))(*inputs)


_run_compiled = jax.jit(_run, static_argnums=(0, 1, 2))


def _through_layers(module: Any, rows: Rows, remat: bool) -> Pass:
    floats = [x for x in jax.tree.leaves(nnx.state(module, nnx.Param)) if x.dtype.name in _FLOATS]
    context = DenseContext(module.layer_caches, rows, max(floats, key=jnp.size).dtype, remat)
    positions = context.places.offsets if rows.positions is None else rows.positions
    more = {}
    if rows.inputs_embeds is not None:
        if "inputs_embeds" not in inspect.signature(module.hidden_states).parameters:
            raise ValueError(f"{type(module).__name__}.hidden_states has no parameter inputs_embeds.")
        more["inputs_embeds"] = rows.inputs_embeds.reshape(rows.token_ids.size, -1)
    flat = module.hidden_states(rows.token_ids.ravel(), positions.ravel(), context, **more)
    return Pass(module, rows, context, flat.reshape(*rows.token_ids.shape, -1))


def hidden(done: Pass) -> jax.Array:
    return done.hidden


def logits(done: Pass) -> jax.Array:
    return _logits_of(done.module, done.hidden)


def logits_and_hidden(done: Pass) -> tuple[jax.Array, jax.Array]:
    return logits(done), done.hidden


def logits_and_all_hidden(done: Pass) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    if not done.context.layer_inputs:
        raise ValueError("For every layer's hidden states, a model must call its layers with run_layer.")
    return logits(done), (*(x.reshape(done.hidden.shape) for x in done.context.layer_inputs), done.hidden)


def experts(done: Pass) -> jax.Array:
    if not done.context.routes.taken:
        raise ValueError("This model has no experts.")
    chosen = done.context.routes.stacked(len(done.module.layer_caches))
    is_live = done.context.places.sequences[..., None, None] >= 0
    return jnp.where(is_live, chosen.reshape(*is_live.shape[:2], *chosen.shape[1:]), -1)


def logprobs(done: Pass, temperature: jax.Array) -> jax.Array:
    return _score_next(done, temperature, with_entropy=False)[0]


def logprobs_and_entropy(done: Pass, temperature: jax.Array) -> tuple[jax.Array, ...]:
    return _score_next(done, temperature, with_entropy=True)


OF_NEXT_TOKENS = (logprobs, logprobs_and_entropy)  # a column fewer than the tokens


def _score_next(done: Pass, temperature: jax.Array, with_entropy: bool) -> tuple[jax.Array, ...]:
    """A few columns at a time."""
    module, (batch, length) = done.module, done.rows.token_ids.shape

    def score(hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
        every = jax.nn.log_softmax(_logits_of(module, hidden) / temperature)
        is_target = targets[..., None] == jnp.arange(every.shape[-1])  # a gather would unshard the vocabulary
        chosen = jnp.where(is_target, every, 0).sum(axis=-1)
        return (chosen, _entropy(every)) if with_entropy else (chosen,)

    at_once = max(_LOGITS_AT_ONCE // module.shape.vocab_size, _LEAST_TOKENS_AT_ONCE)
    count = 1 if is_captured(module) else min(-(-batch * length // at_once), length)
    size = -(-length // count)

    def cut(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    inputs = done.hidden, jnp.roll(done.rows.token_ids, -1, axis=1)
    if count == 1:
        scores = score(*inputs)
    else:
        step = jax.checkpoint(lambda each: score(*each), prevent_cse=False)
        scores = jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(batch, -1), lax.map(step, tuple(map(cut, inputs)))
        )
    sequences = done.context.places.sequences
    goes_on = sequences[:, :-1] == sequences[:, 1:]
    return tuple(jnp.where(goes_on, x[:, : length - 1], 0) for x in scores)


def _entropy(logprobs: jax.Array) -> jax.Array:
    finite = jnp.maximum(logprobs, np.finfo(np.float32).min)  # a model may rule tokens out with -inf
    return -(jnp.exp(finite) * finite).sum(axis=-1)


def _logits_of(module: Any, hidden: jax.Array) -> jax.Array:
    if not module.shape.generates:
        raise ValueError("This model has no head for the next token. Use final_hidden_states and scores.")
    return jnp.reshape(module.logits(hidden.reshape(-1, hidden.shape[-1])), (*hidden.shape[:2], -1))
