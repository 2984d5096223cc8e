"""The protocol between a model and the engine, and the dense forward that follows from it."""

import functools
from typing import Any, Literal, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from pagejax.models.config import ModelShape
from pagejax.models.context import Attend as Attend
from pagejax.models.context import DenseContext
from pagejax.models.context import StepContext as StepContext
from pagejax.models.layer_cache import LayerCache, PagedKV
from pagejax.models.sharding import MeshLayout

Params = dict[str, Any]  # nested dictionaries with string keys, and arrays as leaves
_FLOATS = ("float64", "float32", "bfloat16", "float16")


class CausalLM(nnx.Module):
    """The base of every model. A subclass sets `shape` and defines `hidden_states` and `logits`.

    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    grads = jax.grad(lambda params: loss(model.with_params(params)(token_ids)))(model.params)
    """

    shape: ModelShape
    layout: MeshLayout = MeshLayout()

    def hidden_states(self, token_ids: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        """[tokens, hidden] after the final norm, for a flat batch. Only `attend` may mix tokens."""
        raise NotImplementedError

    def logits(self, hidden: jax.Array) -> jax.Array:
        """float32 [tokens, vocab] from [tokens, hidden]."""
        raise NotImplementedError

    @property
    def layer_caches(self) -> tuple[LayerCache, ...]:
        """What each layer keeps, by its number in `attend` or `recur`. By default all are alike."""
        shape = self.shape
        return (PagedKV(num_kv_heads=shape.num_kv_heads, head_dim=shape.head_dim),) * shape.num_layers

    @property
    def params(self) -> Params:
        """The weights as a plain tree, which is what the engine takes."""
        return unflatten({name: variable.get_value() for name, variable in variables(self).items()})

    def with_params(self, params: Params) -> Self:
        """A module over these arrays or tracers. Copies none of them."""
        graph, state = nnx.split(self)
        given, wanted = flatten(params), {_name(path): (path, old) for path, old in nnx.to_flat_state(state)}
        check_shapes(
            {name: jnp.shape(value) for name, value in given.items()},
            {name: old.get_value().shape for name, (_, old) in wanted.items()},
            "The params tree",
        )
        values = {path: old.replace(given[name]) for name, (path, old) in wanted.items()}
        return nnx.merge(graph, nnx.from_flat_state(values))

    def with_layout(self, layout: MeshLayout) -> Self:
        module = nnx.clone(self)
        module.layout = layout
        return module

    def with_context(self, length: int) -> Self:
        """The module as an engine with this `max_model_len` runs it. Only LongRoPE depends on that."""
        return self

    @overload
    def __call__(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: Literal[False] = False,
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: Literal[True],
    ) -> tuple[jax.Array, jax.Array]: ...

    def __call__(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: bool = False,
    ) -> jax.Array | tuple[jax.Array, jax.Array]:
        """The dense, differentiable forward: float32 logits [batch, length, vocab] of [batch, length] ids.

        It computes in the dtype of the weights, and follows their shardings on whatever mesh they have.

        Args:
          attention_mask: [batch, length], 0 for padding. Padding on the right needs no mask.
          return_hidden_states: also return [batch, length, hidden], after the final norm.
        """
        ids = jnp.asarray(token_ids)
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"token_ids must be integers of shape [batch, length], not {jax.typeof(ids)}.")
        if ids.shape[1] > self.shape.max_model_len:
            raise ValueError(
                f"{ids.shape[1]} tokens exceed this model's {self.shape.max_model_len} positions."
            )
        mask = None if attention_mask is None else jnp.asarray(attention_mask, bool)
        if mask is not None and mask.shape != ids.shape:
            raise ValueError(f"attention_mask has the shape {mask.shape}, but token_ids has {ids.shape}.")
        if isinstance(token_ids, np.ndarray) and not isinstance(attention_mask, jax.Array):
            live = token_ids if attention_mask is None else token_ids[np.asarray(attention_mask, bool)]
            if (outside := live[(live < 0) | (live >= self.shape.vocab_size)]).size:
                raise ValueError(
                    f"Token id {outside[0]} is outside the vocabulary of {self.shape.vocab_size}."
                )
        graph, state = nnx.split(self.with_context(ids.shape[1]).with_layout(MeshLayout()))
        # As in the engine, float32 means full precision on accelerators too, unless the caller chose one.
        is_float32 = all(weight.dtype == jnp.float32 for weight in flatten(self.params).values())
        precision = jax.default_matmul_precision.value or ("highest" if is_float32 else None)
        with jax.default_matmul_precision(precision):
            logits, hidden = _dense_forward(graph, state, ids, mask)
        return (logits, hidden) if return_hidden_states else logits


@functools.partial(jax.jit, static_argnums=0)
def _dense_forward(
    graph: nnx.GraphDef[CausalLM], state: Any, token_ids: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    def forward(state: Any, ids: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        module = nnx.merge(graph, state)
        mask = jnp.ones(ids.shape, bool) if mask is None else mask
        positions = jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
        floats = [leaf for leaf in jax.tree.leaves(state) if leaf.dtype.name in _FLOATS]
        context = DenseContext(module.layer_caches, positions, mask, max(floats, key=jnp.size).dtype)
        hidden = module.hidden_states(ids.ravel(), positions.ravel(), context)
        return module.logits(hidden).reshape(*ids.shape, -1), hidden.reshape(*ids.shape, -1)

    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((state, token_ids))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return forward(state, token_ids, mask)
    # Explicit axes, the default of `jax.make_mesh`, would ask every product for its output's sharding.
    spec = PartitionSpec(*jax.typeof(token_ids).sharding.spec, None)
    with jax.sharding.use_abstract_mesh(mesh):
        logits, hidden = jax.sharding.auto_axes(forward, out_sharding=(spec, spec))(state, token_ids, mask)
    return logits, hidden


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def variables(module: nnx.Module) -> dict[str, Any]:
    """The module's variables by dotted name."""
    return {_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def weight_shapes(module: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: variable.get_value().shape for name, variable in variables(module).items()}


def flatten(params: Params) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in traverse_util.flatten_dict(params).items()}


def unflatten(leaves: dict[str, Any]) -> Params:
    return dict(traverse_util.unflatten_dict(leaves, sep="."))


def check_shapes(found: dict[str, tuple[int, ...]], wanted: dict[str, tuple[int, ...]], subject: str) -> None:
    """Refuses, by name, weights that are missing, unexplained or of the wrong shape."""

    def some(names: set[str]) -> str:
        return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

    faults = []
    if missing := wanted.keys() - found.keys():
        faults.append(f"it lacks {some(missing)}")
    if extra := found.keys() - wanted.keys():
        faults.append(f"the model has no place for {some(extra)}")
    if wrong := [name for name in wanted if name in found and found[name] != wanted[name]]:
        faults.append(f"{wrong[0]} has the shape {found[wrong[0]]} instead of {wanted[wrong[0]]}")
    if faults:
        raise ValueError(
            f"{subject} does not fit the model: {'; '.join(faults)}. "
            "Check that the weights and config.json belong to the same model."
        )
