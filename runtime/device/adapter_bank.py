"""The adapter slots on the devices, and which of them each running sequence reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from pagejax.models import CausalLM
from pagejax.models.lora.bank import Bank
from pagejax.pallas_kernels.matmul.low_rank import LowRankSlots
from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.runtime.device.forward import per_rank
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import Bucket, StepInputs
from pagejax.runtime.device.transfer import OUT_OF_RANGE, shardings_of, to_devices

NO_ADAPTER = -1


class AdapterChanges(NamedTuple):
    """What the devices lack for a step. Most steps have none."""

    table: np.ndarray  # int32 [ranks * max_num_seqs], each sequence's adapter slot
    loads: Sequence[tuple[int, int, list[np.ndarray]]]  # (rank, adapter slot, the leaves of a packed adapter)


class AdapterBank:
    """All like products share two small programs, which exist from the start: no adapter ever compiles."""

    def __init__(self, blueprint: Blueprint, program: Callable[[tuple[str, Any]], Any]) -> None:
        assert blueprint.bank is not None
        self._target, self._abstract = blueprint.target, blueprint.bank.abstract
        self._writes = [program(("write_adapter", each)) for each in self._abstract]
        self._bank = [program(("allocate_adapters", each))() for each in self._abstract]
        self._table = self._placed(np.full(_abstract_table(blueprint).shape, NO_ADAPTER, np.int32))
        self.arrays = jax.tree.leaves((self._bank, self._table))  # as `abstract_arrays`

    def apply(self, changes: AdapterChanges) -> None:
        table, loads = changes
        for rank, slot, leaves in loads:
            slots = np.where(np.arange(self._target.num_ranks) == rank, slot, OUT_OF_RANGE).astype(np.int32)
            placed, own = self._placed(slots), _like(self._abstract, leaves)
            for index, write in enumerate(self._writes):
                new = jax.tree.map(to_devices, own[index], shardings_of(_one_slot(self._abstract[index])))
                self._bank[index] = write(self._bank[index], placed, new)
        self._table = self._placed(table)
        self.arrays = jax.tree.leaves((self._bank, self._table))

    def _placed(self, array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, self._target.by_rank, array.__getitem__)


def abstract_arrays(b: Blueprint) -> list[jax.ShapeDtypeStruct]:
    """What follows the weights in a step's first argument."""
    return [] if b.bank is None else jax.tree.leaves((b.bank.abstract, _abstract_table(b)))


def step_module(b: Blueprint, arrays: list[jax.Array], buffer: jax.Array, bucket: Bucket) -> CausalLM:
    """The module over a step's first argument, in which each token meets its own sequence's adapter."""
    num_weights = len(b.step_form.abstract)
    module = b.step_form.module(arrays[:num_weights])
    if b.bank is None:
        return module

    def slots_of_tokens(buffer: jax.Array, table: jax.Array) -> jax.Array:
        inputs = StepInputs.split(buffer, bucket)
        lens = jnp.where(jnp.arange(bucket.num_seqs) < inputs.num_seqs, jnp.diff(inputs.query_starts), 0)
        seqs, _, num_live = expand_counts(lens, bucket.num_tokens)
        return jnp.where(jnp.arange(bucket.num_tokens) < num_live, table[inputs.slots[seqs]], NO_ADAPTER)

    bank = _like(b.bank.abstract, arrays[num_weights:-1])
    b.bank.attach(module, bank, per_rank(slots_of_tokens, b.target.mesh)(buffer, arrays[-1]))
    return module


def lower_write(b: Blueprint, abstract: LowRankSlots) -> jax.stages.Lowered:
    def write_adapter(slots: LowRankSlots, slot: jax.Array, new: LowRankSlots) -> Any:
        return jax.tree.map(lambda array, own: array.at[slot[0]].set(own, mode="drop"), slots, new)

    arguments = abstract, b.target.on_each_rank((1,)), _one_slot(abstract)
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, arguments)
    sharded = jax.shard_map(
        write_adapter, mesh=b.target.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
    )
    return jax.jit(sharded, donate_argnums=0, out_shardings=shardings_of(abstract)).lower(*arguments)


def _like(abstract: Bank, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(abstract), leaves)


def _abstract_table(b: Blueprint) -> jax.ShapeDtypeStruct:
    return b.target.on_each_rank((b.batch.max_num_seqs,))


def _one_slot(abstract: LowRankSlots) -> Any:
    def without_slots(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = leaf.sharding.update(spec=P(*leaf.sharding.spec[1:]))
        return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype, sharding=sharding)

    return jax.tree.map(without_slots, abstract)
