"""Opening a model, and binding it to a mesh."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding
from jax.typing import DTypeLike

from pagejax.models.causal_lm import CausalLM, Params, flatten, unflatten, variables
from pagejax.models.config import Fields, ModelShape, read_json
from pagejax.models.loading import hub
from pagejax.models.loading.dummy import Loader, load_dummy, safetensors_loader
from pagejax.models.loading.orbax_files import (
    find_config_folder,
    is_orbax_folder,
    orbax_loader,
    refuse_manager_root,
)
from pagejax.models.registry import build_abstract_module
from pagejax.models.sharding import Axes, plan_layout

_DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelSource:
    """A model whose files have been found and checked. It holds no array."""

    folder: Path  # holds config.json and the tokenizer's files
    config: dict[str, Any]
    generation_config: dict[str, Any]
    eos_token_ids: tuple[int, ...]
    dtype: np.dtype  # the checkpoint's
    _module: CausalLM = dataclasses.field(repr=False)
    _loader: Loader | None = dataclasses.field(repr=False)

    @property
    def shape(self) -> ModelShape:
        return self._module.shape

    def bind(self, mesh: Mesh, dtype: DTypeLike, expert_parallel: bool = False) -> "BoundModel":
        """Lays the model out over a ("data", "tensor") mesh with Auto axes. Allocates nothing."""
        dtype = _checked_dtype(dtype)
        weights = {
            name: _shape_and_axes(name, variable) for name, variable in variables(self._module).items()
        }
        dimensions = [
            (axis, size)
            for shape, axes in weights.values()
            for size, axis in zip(shape, axes, strict=True)
            if axis
        ]
        layout = plan_layout(mesh, self.shape, dimensions, expert_parallel)
        targets = {
            name: jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, layout.spec(*axes)))
            for name, (shape, axes) in weights.items()
        }
        return BoundModel(self, unflatten(targets), self._module.with_layout(layout))

    def _load(self, abstract_params: Params, seed: int) -> Params:
        if self._loader is None:
            raise ValueError("This model was opened with weights=False. Open it again to load its weights.")
        return unflatten(self._loader(flatten(abstract_params), seed))


@dataclasses.dataclass(frozen=True, eq=False)
class BoundModel:
    """A model with a mesh and a dtype."""

    source: ModelSource
    abstract_params: Params = dataclasses.field(repr=False)  # of ShapeDtypeStruct with shardings
    _module: CausalLM = dataclasses.field(repr=False)

    def load_params(self, seed: int = 0) -> Params:
        """Loads each shard straight to its devices. Every process of the mesh must call it."""
        return self.source._load(self.abstract_params, seed)

    def module(self, params: Params) -> CausalLM:
        """The module over these arrays or tracers."""
        return self._module.with_params(params)


def open_model(
    model: str | os.PathLike[str],
    load_format: str = "auto",
    weights: bool = True,
    *,
    config: str | os.PathLike[str] | None = None,
) -> ModelSource:
    """Finds and checks a model's files, and downloads those that are needed and not cached.

    Args:
      model: a hub id, a Hugging Face folder, a folder from `save_checkpoint`, or a step folder of an
        Orbax CheckpointManager.
      load_format: "auto", or "dummy" for random weights.
      weights: False neither downloads nor checks the weights, for a caller who has its own.
      config: the hub id or folder that gives config.json and the tokenizer, if `model` has only weights.
    """
    if load_format not in ("auto", "dummy"):
        raise ValueError(f"load_format must be 'auto' or 'dummy', not {load_format!r}.")
    weights_folder, is_hub_id = hub.find_folder(os.fspath(model))
    folder = find_config_folder(weights_folder if config is None else hub.find_folder(os.fspath(config))[0])
    values = read_json(folder / "config.json")
    module = build_abstract_module(values)
    generation_file = folder / hub.GENERATION_FILE
    generation_config = read_json(generation_file) if generation_file.exists() else {}
    loader: Loader | None = None
    if load_format == "dummy":
        loader = load_dummy
    elif weights and is_orbax_folder(weights_folder):
        loader = orbax_loader(weights_folder, module)
    elif weights:
        refuse_manager_root(weights_folder)
        if is_hub_id:
            hub.download_weights(os.fspath(model), weights_folder)
        loader = safetensors_loader(weights_folder, module)
    return ModelSource(
        folder=folder,
        config=values,
        generation_config=generation_config,
        eos_token_ids=_eos_token_ids(generation_config, values, Fields(values).section("text_config")),
        dtype=_stored_dtype(Fields(values)),
        _module=module,
        _loader=loader,
    )


def load_model(
    model: str | os.PathLike[str] | ModelSource,
    *,
    dtype: DTypeLike = jnp.float32,
    sharding: Sharding | Callable[[str, tuple[int, ...]], Sharding] | None = None,
    seed: int = 0,
) -> CausalLM:
    """The NNX module with its weights, for training or scoring without an engine.

    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    logits = model(token_ids)  # model.params is the tree that the engine takes

    Args:
      model: what `open_model` takes, or what it returns.
      sharding: one for all weights, or a function of a weight's dotted name and shape. Shards load
        straight to their devices. By default everything goes to the first local device.
      seed: of the random weights of a model opened with `load_format="dummy"`.
    """
    source = model if isinstance(model, ModelSource) else open_model(model)
    sharding = sharding or SingleDeviceSharding(jax.local_devices()[0])
    targets = {
        name: jax.ShapeDtypeStruct(
            leaf.shape,
            _checked_dtype(dtype),
            sharding=sharding if isinstance(sharding, Sharding) else sharding(name, leaf.shape),
        )
        for name, leaf in flatten(source._module.params).items()
    }
    return source._module.with_params(source._load(unflatten(targets), seed))


def _shape_and_axes(name: str, variable: Any) -> tuple[tuple[int, ...], Axes]:
    shape = variable.get_value().shape
    axes = variable.get_metadata().get("logical_axes") or (None,) * len(shape)
    if len(axes) != len(shape):
        raise ValueError(f"{name} has the shape {shape}, so it needs {len(shape)} logical_axes, not {axes}.")
    return shape, axes


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    if not any(dtype == name or dtype == jnp.dtype(name) for name in _DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype}.")
    return jnp.dtype(dtype)


def _stored_dtype(fields: Fields) -> np.dtype:
    name = "dtype" if fields.get("dtype") else "torch_dtype"
    dtype = str(fields.get(name) or "float32").removeprefix("torch.")
    if dtype not in _DTYPES:
        raise fields.invalid(name, f"one of {', '.join(_DTYPES)}")
    return jnp.dtype(dtype)


def _eos_token_ids(*configs: dict[str, Any]) -> tuple[int, ...]:
    """Those of the first of the configs that has any."""
    for config in configs:
        if (value := config.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(token, int | float) and token % 1 == 0 for token in ids):
                raise ValueError(
                    f"The model's eos_token_id is {value!r}, but must be an id or a list of ids."
                )
            return tuple(map(int, ids))
    return ()
