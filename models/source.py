"""Opening a model, and binding it to a mesh."""

import dataclasses
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding
from jax.typing import DTypeLike

from pagejax.models.causal_lm import CausalLM, Params, flatten, unflatten, variables, weight_shapes
from pagejax.models.config import Fields, ModelShape, Origin, read_json
from pagejax.models.decoder import Decoder
from pagejax.models.families.heads import POOLING_FILES
from pagejax.models.families.shared import Family
from pagejax.models.loading import buckets, hub, orbax_files, safetensors_files, saved_forms, settings
from pagejax.models.loading.dummy import load_dummy
from pagejax.models.loading.loader import Forms, Loader, Targets
from pagejax.models.loading.quantized import checkpoint
from pagejax.models.loading.quantized.config import MODELOPT_FILE, find_format, refuse_modelopt, side_files
from pagejax.models.loading.quantized.format import Format
from pagejax.models.loading.staging import restore_if_interrupted
from pagejax.models.quantization import check_name, choose_forms, forms_in, load_weights, quantizable_shapes
from pagejax.models.registry import build_abstract_module
from pagejax.models.sharding import Axes, plan_layout, target_on

_DTYPES = ("float32", "bfloat16", "float16")
NO_FOLDER = Path(os.devnull)  # of a module that was built and not loaded

ShardingOf = Callable[[str, tuple[int, ...]], Sharding]  # by a weight's dotted name and shape

_logger = logging.getLogger(__name__)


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
    quantization: str | None = None  # the method that the checkpoint names, such as "awq"
    _quantized: Forms = dataclasses.field(default_factory=dict, repr=False)  # the checkpoint's

    @property
    def shape(self) -> ModelShape:
        return self._module.shape

    def with_context(self, length: int) -> "ModelSource":
        """See `CausalLM.with_context`."""
        return dataclasses.replace(self, _module=self._module.with_context(length))

    def with_forms_of(self, weights: dict[str, Any]) -> "ModelSource":
        """Takes a caller's quantised weights, by dotted name, for the checkpoint's."""
        return dataclasses.replace(self, _quantized=forms_in(self._module, weights) or self._quantized)

    def bind(
        self, mesh: Mesh, dtype: DTypeLike, expert_parallel: bool = False, quantization: str | None = None
    ) -> "BoundModel":
        """Lays the model out over a ("data", "tensor") mesh with Auto axes. Allocates nothing."""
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
        targets = self._targets(
            dtype, quantization, lambda name, _: NamedSharding(mesh, layout.spec(*weights[name][1]))
        )
        return BoundModel(self, unflatten(targets), self._module.with_layout(layout))

    def _targets(self, dtype: DTypeLike, quantization: str | None, sharding_of: ShardingOf) -> Targets:
        dtype = _checked_dtype(dtype)
        forms = choose_forms(self._module, self._quantized, self.quantization, quantization)
        targets = {}
        for name, variable in variables(self._module).items():
            shape, is_wide = variable.get_value().shape, variable.get_metadata().get("float32")
            floats = jax.ShapeDtypeStruct(shape, jnp.float32 if is_wide else dtype)
            weight = forms[name].replace(dtype=dtype) if name in forms else floats
            targets[name] = target_on(weight, sharding_of(name, shape))
        return targets

    def _load(self, abstract_params: Params, seed: int) -> Params:
        if self._loader is None:
            raise ValueError("This model was opened with weights=False. Open it again to load its weights.")
        return unflatten(load_weights(self._loader, flatten(abstract_params), seed))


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
    overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
    download_dir: str | None = None,
) -> ModelSource:
    """Finds and checks a model's files, and downloads those that are needed and not cached.

    Args:
      model: a hub id, a Hugging Face folder, a folder from `save_checkpoint`, or a step folder of an
        Orbax CheckpointManager. A folder under gs:// is copied to the cache.
      load_format: "auto", or "dummy" for random weights.
      weights: False neither downloads nor checks the weights, for a caller who has its own.
      config: the hub id or folder that gives config.json and the tokenizer, if `model` has only weights.
      overrides: fields that replace those of config.json, or of its `text_config` where they stand there.
      revision: the branch, tag or commit of `model` on the hub.
      download_dir: in place of the hub's cache.
    """
    if load_format not in ("auto", "dummy"):
        raise ValueError(f"load_format must be 'auto' or 'dummy', not {load_format!r}.")
    restore_if_interrupted(Path(model).expanduser())
    marks = () if config is None else safetensors_files.ENTRY_FILES
    local = buckets.localized(os.fspath(model), weights and load_format == "auto", download_dir)
    weights_folder, is_hub_id = hub.find_folder(local, marks, revision, download_dir)
    folder = weights_folder
    if config is not None:
        local = buckets.localized(os.fspath(config), False, download_dir)
        folder = hub.find_folder(local, download_dir=download_dir)[0]
    folder = orbax_files.find_config_folder(folder)
    values = settings.overridden(read_json(folder / "config.json"), overrides or {})
    is_orbax = orbax_files.is_orbax_folder(weights_folder)
    format = None if is_orbax else find_format(values)  # which describes safetensors
    module, family = build_abstract_module(values)
    if format and family is None:
        raise ValueError(
            f"config.json says that the weights are quantised by {format.method}. That is read for the "
            "built-in families, and not for a model of your own."
        )
    if is_hub_id and config is None and not module.shape.generates:
        hub.download_if_published(os.fspath(model), folder, POOLING_FILES)
    generation_config = settings.read_generation_config(folder, values)
    eos_token_ids, dtype = settings.eos_token_ids(generation_config, values), settings.stated_dtype(values)
    loader: Loader | None = None
    if load_format == "dummy":
        loader = Loader(load_dummy)
    elif weights and is_orbax:
        for name in safetensors_files.ENTRY_FILES:
            if (weights_folder / name).exists():
                raise ValueError(
                    f"{weights_folder} holds two sets of weights: {name}, and an Orbax checkpoint. "
                    "Move out the one that should not be served."
                )
        loader = orbax_files.orbax_loader(weights_folder, weight_shapes(module))
    elif weights:
        orbax_files.refuse_manager_root(weights_folder)
        if values.get("transformers_weights") not in (None, *safetensors_files.ENTRY_FILES):
            raise Fields(values).invalid("transformers_weights", "null, and the usual names for the files")
        hub_id = os.fspath(model) if is_hub_id else None
        if hub_id and not safetensors_files.has_weights(weights_folder):
            hub.download_if_published(hub_id, weights_folder, [MODELOPT_FILE])
        if format is None:
            refuse_modelopt(weights_folder)
        if hub_id:
            hub.download_weights(hub_id, weights_folder)
        loader, format = _open_safetensors(weights_folder, values, module, family, hub_id)
    dtype = dtype or (loader.dtype if loader else "float32")
    forms = loader.quantized if loader else {}
    if is_orbax and (load_format == "dummy" or not weights):
        forms = saved_forms.read_forms(weights_folder, weight_shapes(module))
    if format and family and isinstance(module, Decoder) and (load_format == "dummy" or not weights):
        shapes = quantizable_shapes(module)
        forms = checkpoint.planned_forms(format, shapes, family.tensor_names, module.config, dtype)
    return ModelSource(
        folder=folder,
        config=values,
        generation_config=generation_config,
        eos_token_ids=eos_token_ids,
        dtype=jnp.dtype(dtype),
        _module=module,
        _loader=loader,
        quantization=format.method if format else None,
        _quantized=forms,
    )


def _open_safetensors(
    folder: Path, config: dict[str, Any], module: CausalLM, family: Family | None, hub_id: str | None
) -> tuple[Loader, Format | None]:
    shapes, format = weight_shapes(module), None
    if family and isinstance(module, Decoder):
        stored = safetensors_files.open_tensors(folder, family.tensor_names.is_used)
        if not module.shape.generates:
            stored = {name: tensor for name, tensor in stored.items() if "lm_head." not in name}
        # Beside floats, a quantiser's own files are left over or are about an export.
        is_packed = not checkpoint.are_floats(stored)
        if is_packed and hub_id:
            hub.download_if_published(hub_id, folder, side_files(config))
        if format := find_format(config, folder if is_packed else None):
            stored = checkpoint.decoded(stored, format, family.tensor_names, folder)
        checkpoint.check_scaled(stored, format, folder)
        tensors = family.tensor_names.for_decoder(stored, module.config)
        tensors = checkpoint.without_zero_biases(tensors, shapes) if format else tensors
    else:
        checkpoint.check_scaled(tensors := safetensors_files.open_tensors(folder), None, folder)
    if (folder / "adapter_config.json").exists():
        _logger.warning("%s has an adapter_config.json. That adapter is not applied unless merged.", folder)
    return safetensors_files.safetensors_loader(folder, tensors, shapes), format


def load_model(
    model: str | os.PathLike[str] | ModelSource,
    *,
    dtype: DTypeLike = jnp.float32,
    sharding: Sharding | ShardingOf | None = None,
    seed: int = 0,
    quantization: str | None = None,
) -> CausalLM:
    """The NNX module with its weights, for training or scoring without an engine.

    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    logits = model(token_ids)  # model.params is the tree that the engine takes

    Args:
      model: what `open_model` takes, or what it returns.
      sharding: one for all weights, or a function of a weight's dotted name and shape. Shards load
        straight to their devices. By default everything goes to the first local device.
      seed: of the random weights of a model opened with `load_format="dummy"`.
      quantization: "fp8", "int8" or "int4" quantises the weights as they load.
    """
    check_name(quantization)
    source = model if isinstance(model, ModelSource) else open_model(model)
    sharding = sharding or make_single_device_sharding(jax.local_devices()[0])
    targets = source._targets(
        dtype,
        quantization,
        lambda name, shape: sharding if isinstance(sharding, Sharding) else sharding(name, shape),
    )
    module = source._module.with_params(source._load(unflatten(targets), seed))
    texts = json.dumps(source.config), json.dumps(source.generation_config)
    module.origin = Origin(source.folder, *texts, source.quantization)
    return module


def source_of(module: CausalLM, config: str | os.PathLike[str] | None = None) -> ModelSource:
    """Describes a module as it is now, whatever was changed in it. Its weights go to an engine as params.

    Its files are those of `config`, a hub id or folder, or else those that it was loaded from, if any.
    """
    if not isinstance(getattr(module, "shape", None), ModelShape):
        raise ValueError(f"{type(module).__name__} must set shape to a ModelShape.")
    folder, values, generation_config, quantization = NO_FOLDER, {}, {}, None
    if origin := module.origin:
        folder, quantization = origin.folder, origin.quantization
        values, generation_config = json.loads(origin.config), json.loads(origin.generation_config)
    if config is not None:
        folder = hub.find_folder(buckets.localized(os.fspath(config), False, None))[0]
        values = read_json(folder / "config.json")
        generation_config = settings.read_generation_config(folder, values)
    weights = flatten(module)
    shapes = {name: jax.ShapeDtypeStruct(weight.shape, jnp.float32) for name, weight in weights.items()}
    return ModelSource(
        folder=folder,
        config=values,
        generation_config=generation_config,
        eos_token_ids=settings.eos_token_ids(generation_config, values),
        dtype=jnp.dtype(max(weights.values(), key=lambda weight: math.prod(weight.shape)).dtype),
        _module=module.with_params(unflatten(shapes)),
        _loader=None,
        quantization=quantization,
    )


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
