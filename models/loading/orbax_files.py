"""Orbax checkpoints: pagejax's own self-contained folder, and the step folders of a trainer.

Orbax is imported only when one of them is touched, because importing it takes seconds.
"""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from pagejax.models.causal_lm import Params, check_shapes
from pagejax.models.loading.loader import Loader, Targets
from pagejax.models.loading.manifest import MANIFEST, check_manifest, damaged
from pagejax.models.loading.orbax_errors import one_error
from pagejax.models.loading.saved_forms import arrays_of, read_forms, weights_of

_TREE_MARKER = "_METADATA"  # Orbax writes this beside each saved tree
_OTHER_FORMATS = {
    "adapter_config.json": "an adapter: merge it into its base model first",
    "params.json": "Meta's or Mistral's own format: use the model's Hugging Face release",
    "*.gguf": "a GGUF file: use the model's safetensors release",
    "snapshots/*/config.json": "a hub cache's revisions: give the hub id, or one folder under snapshots",
}

Keys = tuple[Any, ...]


def write_params(folder: Path, params: Params) -> None:
    import orbax.checkpoint as ocp

    with one_error(OSError), ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder, params)


def is_orbax_folder(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or bool(_saved_trees(folder))


def is_step_folder(folder: Path) -> bool:
    return not (folder / MANIFEST).exists() and bool(_saved_trees(folder))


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
    for pattern, advice in _OTHER_FORMATS.items():
        if any(folder.glob(pattern)):
            raise ValueError(f"{folder} has no config.json. It holds {advice}.")
    raise ValueError(f"{folder} has no config.json. Give a Hugging Face folder, an Orbax folder or a hub id.")


def refuse_manager_root(folder: Path) -> None:
    if steps := [path for path in folder.glob("*[0-9]") if _saved_trees(path)]:
        latest = max(steps, key=lambda path: (len(path.name), path.name))
        raise ValueError(f"{folder} holds the steps of a CheckpointManager. Choose one, such as {latest}.")


def _saved_trees(folder: Path) -> list[Path]:
    return sorted(marker.parent for pattern in ("", "*/") for marker in folder.glob(pattern + _TREE_MARKER))


def orbax_loader(folder: Path, shapes: dict[str, tuple[int, ...]]) -> Loader:
    """Restores the weights of these names, wherever in the saved trees they are, and nothing else."""
    if (folder / MANIFEST).exists():
        check_manifest(folder)
    forms = read_forms(folder, shapes)
    packed = arrays_of(dict(forms))
    stored = {name: shape for name, shape in shapes.items() if name not in forms}
    stored |= {name: array.shape for name, array in packed.items()}

    def load(targets: Targets, seed: int) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        with one_error(partial(damaged, folder)):
            saved = {tree: ocp.PyTreeCheckpointHandler().metadata(tree).tree for tree in _saved_trees(folder)}
        tree, keys = _find_weights(folder, saved, stored)
        leaves = _leaves(saved[tree])
        check_floats(
            {name: leaves[keys[name]] for name in stored if name not in packed}, f"the checkpoint in {folder}"
        )
        for name, array in packed.items():  # or Orbax would cast it
            if (dtype := leaves[keys[name]].dtype) != array.dtype:
                raise damaged(folder, f"{name} is {dtype}, but {MANIFEST} says {array.dtype}")
        by_keys = {keys[name]: target for name, target in arrays_of(targets).items()}
        wanted = jax.tree.map_with_path(
            lambda path, _: by_keys.get(_keys(path), ocp.PLACEHOLDER), saved[tree]
        )
        args = ocp.args.PyTreeRestore(
            wanted, restore_args=ocp.checkpoint_utils.construct_restore_args(wanted)
        )
        with one_error(partial(damaged, folder)), ocp.PyTreeCheckpointer() as checkpointer:
            restored = _leaves(checkpointer.restore(tree, args=args))
        return weights_of({name: restored[own] for name, own in keys.items()}, targets)

    return Loader(load, quantized=forms)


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


def check_floats(weights: dict[str, Any], place: str) -> None:
    """Bare quantised values have the right names and shapes, and mean nothing without their scales."""
    for name, weight in weights.items():
        dtype = jnp.dtype(getattr(weight, "dtype", float))
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
            raise ValueError(f"In {place}, {name} is {dtype}, but weights must be floats of 16 bits or more.")


def _keys(path: Keys) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _leaves(tree: Any) -> dict[Keys, Any]:
    return {_keys(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
