"""Orbax checkpoints: pagejax's own self-contained folder, and the step folders of a trainer.

Orbax is imported only when one of them is touched, because importing it takes seconds.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pagejax.models.causal_lm import CausalLM, Params, check_shapes, weight_shapes
from pagejax.models.config import read_json
from pagejax.models.loading.dummy import Loader, Targets
from pagejax.models.loading.hub import GENERATION_FILE, TOKENIZER_FILES, find_folder

if TYPE_CHECKING:
    from pagejax.models.source import ModelSource

FORMAT_VERSION = 1
_MANIFEST = "pagejax.json"
_PARAMS = "params"
_TREE_MARKER = "_METADATA"  # Orbax writes this beside each saved tree

Keys = tuple[Any, ...]


def save_checkpoint(
    source: "ModelSource",
    params: Params,
    directory: str | os.PathLike[str],
    overwrite: bool = False,
    *,
    tokenizer: str | None = None,
) -> None:
    """Writes weights, config and tokenizer as one folder that `open_model` and `LLM` load on any mesh.

    The folder appears whole or not at all. Every process that holds a part of `params` must call this, with a
    directory that they share. `overwrite` replaces an earlier checkpoint of this kind, and nothing else.
    `tokenizer` is a folder or hub id to take in place of the model's own.
    """
    import orbax.checkpoint as ocp

    if "://" in os.fspath(directory):
        raise ValueError(f"Cannot save to {directory}: give a local or mounted folder.")
    target = Path(directory).expanduser().resolve()
    source._module.with_params(params)  # refuses a tree that could not be loaded again
    _check_target(target, overwrite)
    tokenizer_folder = find_folder(tokenizer)[0] if tokenizer else source.folder
    is_leader = jax.process_index() == 0
    suffix = multihost_utils.broadcast_one_to_all(np.frombuffer(os.urandom(4), np.uint8))
    staging = target.with_name(f".{target.name}.partial-{np.asarray(suffix, np.uint8).tobytes().hex()}")
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(staging / _PARAMS, params)
        if is_leader:
            _write_side_files(source, tokenizer_folder, params, staging)
            _check_target(target, overwrite)
            _replace(target, staging)
    except OSError as error:
        raise ValueError(f"Cannot write the checkpoint {target}: {error}.") from error
    finally:
        if is_leader:
            shutil.rmtree(staging, ignore_errors=True)
    multihost_utils.sync_global_devices("save_checkpoint")


def _check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not (target / _MANIFEST).exists():
        raise ValueError(f"{target} exists and is no pagejax checkpoint, so it stays. Choose another folder.")
    if not overwrite:
        raise ValueError(f"{target} already holds a checkpoint. Choose another folder, or set overwrite.")


def _write_side_files(source: "ModelSource", tokenizer_folder: Path, params: Params, folder: Path) -> None:
    for origin, patterns in ((tokenizer_folder, TOKENIZER_FILES), (source.folder, [GENERATION_FILE])):
        for path in (path for pattern in patterns for path in origin.glob(pattern)):
            copy = folder / path.relative_to(origin)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    config = {name: value for name, value in source.config.items() if name != "torch_dtype"}
    config["dtype"] = max(jax.tree.leaves(params), key=np.size).dtype.name
    files = sorted((folder / _PARAMS).rglob("d/*"))  # TensorStore's data files
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    manifest = {"format_version": FORMAT_VERSION, "file_sizes": sizes}
    for name, content in (("config.json", config), (_MANIFEST, manifest)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _replace(target: Path, staging: Path) -> None:
    if not (target / _MANIFEST).exists():
        staging.rename(target)
        return
    # A folder cannot be renamed over a full one, so the old one steps aside until the new one is in place.
    old = Path(tempfile.mkdtemp(prefix=f".{target.name}.old-", dir=target.parent))
    target.rename(old)
    try:
        staging.rename(target)
    except BaseException:
        old.rename(target)
        raise
    shutil.rmtree(old)


def is_orbax_folder(folder: Path) -> bool:
    return (folder / _MANIFEST).exists() or bool(_saved_trees(folder))


def is_step_folder(folder: Path) -> bool:
    return not (folder / _MANIFEST).exists() and bool(_saved_trees(folder))


def find_config_folder(folder: Path) -> Path:
    """The folder with config.json: this one, or for a step folder also the two above it."""
    for candidate in (folder, *folder.parents[:2]) if is_orbax_folder(folder) else (folder,):
        if (candidate / "config.json").exists():
            return candidate
    if is_orbax_folder(folder):
        raise ValueError(
            f"{folder} holds Orbax weights but no config.json. Name the model that they belong to with "
            "hf_config_path (`config` of open_model), or copy its config and tokenizer beside the steps."
        )
    refuse_manager_root(folder)
    raise ValueError(f"{folder} has no config.json. Give a Hugging Face folder, an Orbax folder or a hub id.")


def refuse_manager_root(folder: Path) -> None:
    if steps := [path for path in folder.glob("*[0-9]") if _saved_trees(path)]:
        latest = max(steps, key=lambda path: (len(path.name), path.name))
        raise ValueError(f"{folder} holds the steps of a CheckpointManager. Choose one, such as {latest}.")


def _saved_trees(folder: Path) -> list[Path]:
    return sorted(marker.parent for pattern in ("", "*/") for marker in folder.glob(pattern + _TREE_MARKER))


def orbax_loader(folder: Path, module: CausalLM) -> Loader:
    """Restores the module's weights, wherever in the saved trees they are, and nothing else."""
    if (folder / _MANIFEST).exists():
        _check_manifest(folder)

    def load(targets: Targets, seed: int) -> dict[str, jax.Array]:
        import orbax.checkpoint as ocp

        with _reading(folder):
            saved = {tree: ocp.PyTreeCheckpointHandler().metadata(tree).tree for tree in _saved_trees(folder)}
        tree, keys = _find_weights(folder, saved, weight_shapes(module))
        by_keys = {keys[name]: target for name, target in targets.items()}
        wanted = jax.tree.map_with_path(
            lambda path, _: by_keys.get(_keys(path), ocp.PLACEHOLDER), saved[tree]
        )
        args = ocp.args.PyTreeRestore(
            wanted, restore_args=ocp.checkpoint_utils.construct_restore_args(wanted)
        )
        with _reading(folder), ocp.PyTreeCheckpointer() as checkpointer:
            restored = _leaves(checkpointer.restore(tree, args=args))
        return {name: restored[keys[name]] for name in targets}

    return load


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise  # the device is full; the files are fine
    except Exception as error:  # Orbax raises plain Exceptions
        raise _damaged(folder, error) from error


def _check_manifest(folder: Path) -> None:
    manifest = read_json(folder / _MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, but this pagejax reads {FORMAT_VERSION}. Upgrade it."
        )
    if not isinstance(sizes := manifest.get("file_sizes"), dict):
        raise _damaged(folder, f"{_MANIFEST} has no file_sizes")
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise _damaged(folder, f"{name} should have {size} bytes")


def _damaged(folder: Path, cause: Exception | str) -> ValueError:
    reason = str(cause)[:300]
    return ValueError(
        f"The checkpoint in {folder} is incomplete or damaged. Copy or save it again. ({reason})"
    )


def _find_weights(
    folder: Path, saved: dict[Path, Any], shapes: dict[str, tuple[int, ...]]
) -> tuple[Path, dict[str, Keys]]:
    """The saved tree that holds the weights, and the keys of each weight in it."""
    leaves = {
        (tree, *keys): leaf for tree, content in saved.items() for keys, leaf in _leaves(content).items()
    }
    tops = {name.partition(".")[0] for name in shapes}
    prefixes = {keys[:depth] for keys in leaves for depth in range(1, len(keys)) if keys[depth] in tops}

    def name_of(keys: Keys) -> str:
        name = ".".join(keys)
        return name if name in shapes else name.removesuffix(".value")  # an nnx.State adds that key

    candidates = {
        prefix: {name_of(keys[len(prefix) :]): keys for keys in leaves if keys[: len(prefix)] == prefix}
        for prefix in sorted(prefixes)
    }

    # An optimiser's moments and a moving average have the same names and shapes as the weights.
    def rank(prefix: Keys) -> tuple[int, int, bool]:
        label = prefix[-1] if len(prefix) > 1 else prefix[0].name
        return len(shapes.keys() - candidates[prefix].keys()), len(prefix), label not in ("params", "model")

    ranked = sorted(candidates, key=rank)
    if len(ranked) > 1 and rank(ranked[0]) == rank(ranked[1]):
        places = " and ".join("/".join(map(str, prefix)) for prefix in ranked[:2])
        raise ValueError(f"Both {places} hold weights. Save the ones to serve under the key 'params'.")
    found = candidates[ranked[0]] if ranked else {}
    stored = {name: tuple(getattr(leaves[keys], "shape", ())) for name, keys in found.items()}
    check_shapes(stored, shapes, f"The checkpoint in {folder}")
    return ranked[0][0], {name: keys[1:] for name, keys in found.items()}


def _keys(path: Keys) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _leaves(tree: Any) -> dict[Keys, Any]:
    return {_keys(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
