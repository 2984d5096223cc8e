"""The protocol between a model and the engine, and the dense forward that follows from it."""

from collections.abc import Mapping
from typing import Any, Literal, Self, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.typing import ArrayLike

from pagejax.models.config import ModelShape, Origin
from pagejax.models.context import Attend as Attend
from pagejax.models.context import StepContext as StepContext
from pagejax.models.dense import forward
from pagejax.models.dense.lifting import mending_captures
from pagejax.models.dense.rows import DenseOptions, checked_rows
from pagejax.models.layer_cache import LayerCache, PagedKV
from pagejax.models.sharding import MeshLayout

Params = dict[str, Any]  # nested dictionaries with string keys, and arrays as leaves
_NO_WEIGHTS = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)
_WEIGHTS = nnx.Not(_NO_WEIGHTS)


class CausalLM(nnx.Module):
    """The base of every model. A subclass sets `shape` and defines `hidden_states` and `logits`.

    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    grads = jax.grad(lambda params: loss(model.with_params(params)(token_ids)))(model.params)
    """

    shape: ModelShape
    layout: MeshLayout = MeshLayout()
    origin: Origin | None = None  # from `load_model`, for `LLM(module)`

    @property
    def embeds_need_ids(self) -> bool:
        """Whether it reads the token ids even beside `inputs_embeds`."""
        return False

    def hidden_states(self, token_ids: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        """[tokens, hidden] after the final norm, for a flat batch. Only `attend` may mix tokens."""
        raise NotImplementedError

    def logits(self, hidden: jax.Array) -> jax.Array:
        """float32 [tokens, vocab] from [tokens, hidden]."""
        raise NotImplementedError

    def scores(self, hidden: jax.Array) -> jax.Array:
        """float32 [..., labels] from [..., hidden], in a model whose shape has `num_labels`."""
        raise ValueError("This model has no score head, as a ForSequenceClassification checkpoint has.")

    @property
    def layer_caches(self) -> tuple[LayerCache, ...]:
        """What each layer keeps, by its number in `attend` or `recur`. By default all are alike."""
        shape = self.shape
        return (PagedKV(num_kv_heads=shape.num_kv_heads, head_dim=shape.head_dim),) * shape.num_layers

    @property
    def params(self) -> Params:
        """The weights as a plain tree, which is what the engine takes."""
        return unflatten({name: variable.get_value() for name, variable in variables(self).items()})

    def with_params(self, params: Mapping[Any, Any]) -> Self:
        """A module over these arrays or tracers. Copies none of them."""
        graph, state, *rest = nnx.split(self, _WEIGHTS, ...)
        given, wanted = flatten(params), {_name(path): (path, old) for path, old in nnx.to_flat_state(state)}
        check_shapes(
            {name: jnp.shape(value) for name, value in given.items()},
            {name: old.get_value().shape for name, (_, old) in wanted.items()},
            "The params tree",
        )
        values = {path: old.replace(given[name]) for name, (path, old) in wanted.items()}
        module: Self = nnx.merge(graph, nnx.from_flat_state(values), *map(_seeded, rest), copy=True)
        return module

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
        token_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: Literal[False] = False,
        **options: Unpack[DenseOptions],
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        token_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: Literal[True],
        **options: Unpack[DenseOptions],
    ) -> tuple[jax.Array, jax.Array]: ...

    @overload
    def __call__(
        self,
        token_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: Literal["all"],
        **options: Unpack[DenseOptions],
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]: ...

    def __call__(
        self,
        token_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        return_hidden_states: bool | Literal["all"] = False,
        **options: Unpack[DenseOptions],
    ) -> Any:
        """The dense, differentiable forward: float32 logits [batch, length, vocab] of [batch, length] ids.

        It computes in the dtype of the weights, and follows their shardings on whatever mesh they have.

        Args:
          attention_mask: [batch, length], 0 for padding. Padding on the right needs no mask.
          return_hidden_states: also return [batch, length, hidden], after the final norm. With "all", a tuple
            of each layer's input and then that, as in transformers.
          **options: `segment_ids`, `positions`, `inputs_embeds`, `routed_experts`, `remat`.
        """
        results: dict[bool | str, forward.Result] = {
            False: forward.logits,
            True: forward.logits_and_hidden,
            "all": forward.logits_and_all_hidden,
        }
        if return_hidden_states not in results:
            raise ValueError(
                f"return_hidden_states must be False, True or 'all', not {return_hidden_states!r}."
            )
        return self._forward(token_ids, attention_mask, options, results[return_hidden_states])

    @overload
    def token_logprobs(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        temperature: ArrayLike = 1.0,
        return_entropy: Literal[False] = False,
        **options: Unpack[DenseOptions],
    ) -> jax.Array: ...

    @overload
    def token_logprobs(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        temperature: ArrayLike = 1.0,
        return_entropy: Literal[True],
        **options: Unpack[DenseOptions],
    ) -> tuple[jax.Array, jax.Array]: ...

    def token_logprobs(
        self,
        token_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        temperature: ArrayLike = 1.0,
        return_entropy: bool = False,
        **options: Unpack[DenseOptions],
    ) -> Any:
        """float32 [batch, length - 1]: the logprob of each token but the first. Never holds all the logits.

        It is 0 where that token or the one before is padding, and where a packed sequence starts.

        Args:
          temperature: divides the logits.
          return_entropy: also return the entropy of each distribution, in the same shape.
        """
        is_known = not isinstance(temperature, jax.Array)
        if jnp.ndim(temperature) or (is_known and not 0 < np.asarray(temperature) < np.inf):
            raise ValueError(f"temperature must be one positive number, not {temperature}.")
        result = forward.logprobs_and_entropy if return_entropy else forward.logprobs
        return self._forward(token_ids, attention_mask, options, result, temperature)

    def final_hidden_states(
        self,
        token_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        **options: Unpack[DenseOptions],
    ) -> jax.Array:
        """[batch, length, hidden] after the final norm, with no logits: for a value head, or for `scores`."""
        return jnp.asarray(self._forward(token_ids, attention_mask, options, forward.hidden))

    def chosen_experts(
        self, token_ids: ArrayLike, attention_mask: ArrayLike | None = None, **options: Unpack[DenseOptions]
    ) -> jax.Array:
        """int32 [batch, length, layers, per_token], as `routed_experts` takes it. -1 stands for none."""
        return jnp.asarray(self._forward(token_ids, attention_mask, options, forward.experts))

    def _forward(
        self,
        token_ids: ArrayLike | None,
        attention_mask: ArrayLike | None,
        options: DenseOptions,
        result: forward.Result,
        *arguments: Any,
    ) -> Any:
        if hasattr(self, "qwix_path"):  # qwix marks each module, and then calls the model
            raise ValueError(
                "qwix cannot reach into pagejax's jitted forward, and would change nothing. Use "
                "pagejax.models.add_lora for an adapter, and load_model(quantization=...) to quantise."
            )
        with mending_captures(self):
            rows = checked_rows(self.shape, token_ids, attention_mask, options)
            if token_ids is None and (self.embeds_need_ids or result in forward.OF_NEXT_TOKENS):
                raise ValueError("This needs token_ids beside inputs_embeds, to look up or score them.")
            return forward.dense_forward(self, rows, bool(options.get("remat", True)), result, *arguments)


def _seeded(state: Any) -> Any:
    """A module that was only described has shapes for its random streams. Each gets a key of its own."""
    leaves, structure = jax.tree.flatten(state)
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            leaves[number] = (
                jax.random.split(jax.random.key(number), leaf.shape) if is_key else jnp.zeros_like(leaf)
            )
    return jax.tree.unflatten(structure, leaves)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def variables(module: nnx.Module) -> dict[str, Any]:
    """The module's weights by dotted name."""
    return {_name(path): variable for path, variable in nnx.to_flat_state(nnx.state(module, _WEIGHTS))}


def weight_shapes(module: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: variable.get_value().shape for name, variable in variables(module).items()}


def flatten(params: Mapping[Any, Any] | nnx.Module) -> dict[str, Any]:
    """The weights by dotted name, of a params tree, a module, or a module's `nnx.state`."""
    tree = nnx.state(params) if isinstance(params, nnx.Module) else params
    return {
        _name(path): leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.traversals.flatten_mapping(tree).items()
        if not isinstance(leaf, _NO_WEIGHTS)
    }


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
