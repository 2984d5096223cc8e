"""Saving a model as one self-contained folder: Orbax, or Hugging Face's."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from pagejax.models import exporting
from pagejax.models.causal_lm import Params, flatten, unflatten, variables
from pagejax.models.decoder import Decoder
from pagejax.models.families.heads import POOLING_FILES
from pagejax.models.loading import staging
from pagejax.models.loading.hub import TOKENIZER_FILES, find_folder
from pagejax.models.loading.manifest import MANIFEST, write_manifest
from pagejax.models.loading.orbax_files import check_floats, write_params
from pagejax.models.loading.saved_forms import arrays_of, describe
from pagejax.models.loading.settings import GENERATION_FILE
from pagejax.models.quantization import forms_in
from pagejax.models.registry import build_abstract_module
from pagejax.models.source import NO_FOLDER, ModelSource

_PARAMS = "params"
_TOKENIZER_MARKS = ("tokenizer_config.json", "tokenizer.json")
_PUBLISHED_FORMAT = ("quantization_config", "compression_config")  # true only of the source's own files


def save_checkpoint(
    source: ModelSource,
    params: Params,
    directory: str | os.PathLike[str],
    overwrite: bool = False,
    *,
    tokenizer: str | None = None,
    format: Literal["orbax", "huggingface"] = "orbax",
) -> None:
    """Writes weights, config and tokenizer as one folder that `open_model` and `LLM` load on any mesh.

    The folder appears whole or not at all. Every process that holds a part of `params` must call this, with a
    directory that they share. `overwrite` replaces an earlier checkpoint of this kind, and nothing else.
    `tokenizer` is a folder or hub id to take in place of the model's own. Quantised weights stay packed.

    The format "huggingface" is for transformers. It has the text model alone, in floats.
    """
    if format not in ("orbax", "huggingface"):
        raise ValueError(f"format must be 'orbax' or 'huggingface', not {format!r}.")
    if source.folder == NO_FOLDER:
        raise ValueError("This module has no config.json to save. Name a folder with one as hf_config_path.")
    target, config = target_folder(directory), source.config
    module, family = build_abstract_module(config)
    if any(name.endswith(".lora_a") for name in flatten(params).keys() - variables(module).keys()):
        raise ValueError("These params hold an adapter. Save it with save_lora, or use merge_lora first.")
    module.with_params(params)  # refuses a tree that could not be loaded again
    weights = flatten(params)
    check_floats(weights, "the params tree")
    quantized = describe(forms_in(source._module, weights))
    if format == "huggingface":
        if family is None or not isinstance(module, Decoder):
            raise ValueError("transformers has no class for a model of your own. Save it as Orbax.")
        config, family = exporting.text_model(config, family, module.config)
        tensors = exporting.exported_tensors(weights, family.tensor_names, module.config)
    tokenizer_folder = find_folder(tokenizer, or_with=_TOKENIZER_MARKS)[0] if tokenizer else source.folder
    token = multihost_utils.broadcast_one_to_all(np.frombuffer(os.urandom(4), np.uint8))
    work = staging.work_folder(target, np.asarray(token, np.uint8).tobytes())

    def begin() -> None:
        prepare_target(target, overwrite)
        cleanup.enter_context(staging.claimed(work, target))

    def finish() -> None:
        _write_side_files(source, config, tokenizer_folder, weights, work / "new")
        if format == "orbax":
            write_manifest(work / "new", work / "new" / _PARAMS, quantized)
        _refuse_existing(target, overwrite)
        staging.commit(work, target)
        cleanup.close()

    try:
        with contextlib.ExitStack() as cleanup:
            in_first_process(begin, target)
            if format == "orbax":
                write_params(work / "new" / _PARAMS, unflatten(arrays_of(weights)))
            else:
                for write in exporting.writes(tensors, weights, work / "new"):
                    in_first_process(write, target)
            in_first_process(finish, target)
    except OSError as error:
        raise ValueError(f"Cannot write the checkpoint {target}: {error}.") from error


def target_folder(directory: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(directory):
        raise ValueError(f"Cannot save to {directory}: give a local or mounted folder.")
    return Path(directory).expanduser().resolve()


def prepare_target(target: Path, overwrite: bool) -> None:
    """Clears what dead saves left, and refuses a target that could only fail after the costly work."""
    staging.clear_abandoned(target.parent)
    _refuse_existing(target, overwrite)
    if os.path.ismount(target):
        raise ValueError(f"{target} is a mount point, which cannot be replaced. Choose a folder inside it.")
    try:
        with tempfile.TemporaryFile(dir=next(parent for parent in target.parents if parent.exists())):
            pass
    except OSError as error:
        raise ValueError(f"Cannot write the checkpoint {target}: {error.strerror}.") from error


def _refuse_existing(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not any((target / mark).exists() for mark in (MANIFEST, exporting.EXPORT_MARK)):
        raise ValueError(f"{target} exists and is no pagejax checkpoint, so it stays. Choose another folder.")
    if not overwrite:
        raise ValueError(f"{target} already holds a checkpoint. Choose another folder, or set overwrite.")


def in_first_process(step: Callable[[], None], target: Path) -> None:
    """The other processes wait for it, and fail if it does."""
    failure: Exception | None = None
    if jax.process_index() == 0:
        try:
            step()
        except (OSError, ValueError) as error:
            failure = error
    if multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        raise failure or ValueError(f"Cannot write the checkpoint {target}. Process 0 names the cause.")


def _write_side_files(
    source: ModelSource, config: dict[str, Any], tokenizer_folder: Path, weights: dict[str, Any], folder: Path
) -> None:
    for origin, patterns in (
        (tokenizer_folder, TOKENIZER_FILES),
        (source.folder, [GENERATION_FILE, *POOLING_FILES]),
    ):
        for path in (path for pattern in patterns for path in origin.glob(pattern)):
            copy = folder / path.relative_to(origin)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    config = _without(config, "torch_dtype", *_PUBLISHED_FORMAT)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _without(config["text_config"], *_PUBLISHED_FORMAT)
    config["dtype"] = max(weights.values(), key=lambda weight: math.prod(weight.shape)).dtype.name
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _without(config: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in names}
