"""Joining the processes of several machines into one JAX program, and making sure that they agree."""

import dataclasses
import hashlib
from collections.abc import Mapping

import jax
import numpy as np
from jax._src.distributed import global_state  # no public name leads to its key-value store
from jax.experimental import multihost_utils

from pagejax import __version__
from pagejax.pallas_kernels.cpu.build import is_enabled
from pagejax.runtime.device.lifeline import Lifeline
from pagejax.runtime.values.options import EngineOptions

LOST_PROCESS_SECONDS = 20
"""JAX ends every process once one has been silent for this long."""

_OWN_TO_EACH_PROCESS = (
    "model",
    "hf_config_path",
    "tokenizer",
    "trace_file",
    "process_id",
    "coordinator_address",
)


def join(options: EngineOptions) -> Lifeline | None:
    """Starts `jax.distributed`, which detects on Slurm, MPI and TPU slices what the options leave out.

    Returns None if there is nothing to start. A program that has started it decides itself how it ends.
    """
    if not options.is_multi_process or jax.distributed.is_initialized():
        return None
    jax.distributed.initialize(
        options.coordinator_address,
        options.num_processes,
        options.process_id,
        heartbeat_timeout_seconds=LOST_PROCESS_SECONDS,
    )
    return Lifeline(global_state.client, global_state.process_id)


def check_same_options(options: EngineOptions) -> None:
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    shared = {name: getattr(value, "__name__", value) for name, value in values.items()}
    # They round unlike XLA, and processes that pick different tokens fall out of step.
    cpu_kernels = jax.default_backend() == "cpu" and is_enabled()
    installed = {"version": __version__, "whether the CPU kernels are on": cpu_kernels}
    check_same({name: shared[name] for name in shared if name not in _OWN_TO_EACH_PROCESS} | installed)


def check_same_weights(leaves: list[jax.Array]) -> None:
    """Compares a few of the vectors that every process holds whole, which tells two checkpoints apart."""
    whole = [leaf for leaf in leaves if leaf.ndim == 1 and leaf.is_fully_replicated]
    digest = hashlib.blake2b(b"".join(np.asarray(leaf).tobytes() for leaf in whole[-8:]), digest_size=8)
    check_same({"the model's weights": digest.hexdigest()})


def check_same(values: Mapping[str, object]) -> None:
    """Every process must call it. If the values differ, it raises on all of them."""
    digests = b"".join(
        hashlib.blake2b(repr(value).encode(), digest_size=4).digest() for value in values.values()
    )
    gathered = np.asarray(multihost_utils.process_allgather(np.frombuffer(digests, np.int32)))
    differences = [
        f"{name} (here {repr(value)[:60]})"
        for (name, value), column in zip(values.items(), gathered.T, strict=True)
        if len(set(column)) > 1
    ]
    if differences:
        raise ValueError(f"The hosts disagree on {', '.join(differences)}. Give every host the same.")
