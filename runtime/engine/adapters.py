"""The adapters that an engine knows, in host memory, and which of them its slots hold."""

import dataclasses
import hashlib
import itertools
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np

from pagejax.errors import InvalidRequestError, check_int, check_text, refuse
from pagejax.models.lora.adapters import Adapter, layers_of, on_host
from pagejax.models.lora.bank import BankForm
from pagejax.models.lora.peft_files import read_layers, stamp_of
from pagejax.runtime.device.adapter_bank import NO_ADAPTER, AdapterChanges
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.scheduler import Router, StepPlan


@dataclasses.dataclass(eq=False)
class _Entry:
    """One version of an adapter."""

    request: LoRARequest
    number: int  # never used again
    leaves: list[np.ndarray] | None  # None once `max_cpu_loras` has dropped them
    stamp: object = None  # of its files; None if it came from live arrays, and so cannot be read again
    last_used: int = 0


class Adapters:
    """Any thread may call `ids` and `read`. The rest is for the one that steps."""

    def __init__(self, blueprint: Blueprint, router: Callable[[], Router]) -> None:
        self.num_replacements = 0
        self._options, self._bank, self._router = blueprint.options, blueprint.bank, router
        self._entries: dict[str, _Entry] = {}
        self._added: set[str] = set()
        self._numbers = itertools.count()
        self._reading = threading.Lock()  # so that many requests for a new adapter read it once
        self._table = np.full(
            (blueprint.target.num_ranks, blueprint.batch.max_num_seqs), NO_ADAPTER, np.int32
        )
        self._in_slot: dict[tuple[int, int], tuple[str, int]] = {}  # by rank and slot: the key and the number
        self._kept_kv: set[str] = set()  # replaced under running requests, which no plan will admit again

    def ids(self) -> set[int]:
        return {entry.request.lora_int_id for entry in list(self._entries.values())}

    def read(self, request: LoRARequest) -> _Entry:
        """Checks a request, and reads an adapter that is new."""
        if not (entry := self._entries.get(request.key)):
            with self._reading:
                entry = self._entries.get(request.key) or self._from_files(request)
                entry = self._entries.setdefault(request.key, entry)
        known = entry.request
        is_same = known.lora_name == request.lora_name and request.lora_path in ("", known.lora_path)
        if not is_same and not request.load_inplace:
            raise InvalidRequestError(
                f"lora_int_id {known.lora_int_id} is the adapter {known.lora_name!r} from "
                f"{known.lora_path or 'update_lora'}. Give this one another id, or set load_inplace.",
                "lora_request",
            )
        return entry

    def open(self, request: LoRARequest) -> None:
        """Has the adapter ready for a request that is about to be queued."""
        entry = self.read(request)
        is_newer = request.load_inplace and request.lora_path and stamp_of(request.lora_path) != entry.stamp
        if is_newer or entry.leaves is None:
            old, entry = entry, self._from_files(request if is_newer else entry.request)
            if entry.stamp == old.stamp:
                entry.number = old.number  # a slot may still have it
            self._put(entry, keep_kv=False)
        entry.last_used = next(self._numbers)

    def add(self, request: object) -> None:
        if not isinstance(request, LoRARequest):
            refuse("lora_request", "a LoRARequest", request)
        self.open(request)
        self._added.add(request.key)
        self._trim()

    def update(self, lora: LoRARequest | str, adapter: Adapter, keep_kv: bool) -> LoRARequest:
        request = dataclasses.replace(self._request_for(lora), load_inplace=False)
        leaves = jax.tree.leaves(self._form.pack(on_host(layers_of(adapter))))
        self._put(_Entry(request, next(self._numbers), leaves), keep_kv)
        return request

    def remove(self, lora_int_id: int) -> bool:
        key = LoRARequest("", check_int("lora_int_id", lora_int_id, 1)).key
        if key in self._router().adapters_in_use():
            raise ValueError(f"Open requests use the adapter {lora_int_id}. Let them end, or abort them.")
        if key not in self._entries:
            return False
        self._router().replace_adapter(key)  # its id may come back as another adapter
        self._added.discard(key)
        del self._entries[key]
        return True

    def forget_slots(self) -> None:
        """For when the devices may have lost them. Nobody may be running."""
        self._in_slot.clear()
        self._table[:] = NO_ADAPTER - 1  # unlike any slot, so that the next admission sends the table

    def changes(self, plans: Sequence[StepPlan]) -> AdapterChanges | None:
        """What the devices lack for these plans. Call it once for each step that is launched."""
        wanted, has_changed = {}, False
        if self._kept_kv:
            wanted = {place: key for place, (key, _) in self._in_slot.items() if key in self._kept_kv}
            self._kept_kv = set()
        for rank, plan in enumerate(plans):
            for slot, key, adapter_slot in plan.adapters:
                if key is not None and adapter_slot is not None:
                    wanted[rank, adapter_slot] = key
                value = NO_ADAPTER if adapter_slot is None else adapter_slot
                has_changed |= self._table[rank, slot] != value
                self._table[rank, slot] = value
        loads = []
        for place, key in wanted.items():
            entry = self._entries.get(key)
            if entry and entry.leaves and self._in_slot.get(place) != (key, entry.number):
                self._in_slot[place] = key, entry.number
                loads.append((*place, entry.leaves))
        if loads:
            self._trim()
        return AdapterChanges(self._table.flatten(), loads) if loads or has_changed else None

    @property
    def _form(self) -> BankForm:
        if self._bank is None:
            raise ValueError("An engine takes adapters only if it was started with enable_lora.")
        return self._bank

    def _request_for(self, lora: LoRARequest | str) -> LoRARequest:
        """What a live adapter is known by, from a request or from the name of a new or known adapter."""
        if isinstance(lora, LoRARequest):
            return self.read(lora).request if lora.key in self._entries and not lora.load_inplace else lora
        check_text("lora", lora)
        named = [each.request for each in list(self._entries.values()) if each.request.lora_name == lora]
        if len(named) > 1:
            raise ValueError(f"{len(named)} adapters have the name {lora!r}. Give the LoRARequest of one.")
        # Far from the ids that people choose, and the same in every process.
        number = 2**48 + int.from_bytes(hashlib.blake2s(lora.encode(), digest_size=6).digest())
        return named[0] if named else LoRARequest(lora, number)

    def _put(self, entry: _Entry, keep_kv: bool) -> None:
        key = entry.request.key
        old, self._entries[key] = self._entries.get(key), entry
        if old and old.number != entry.number:
            self.num_replacements += 1
            self._router().replace_adapter(key, keep_kv)
            if keep_kv:
                self._kept_kv.add(key)

    def _from_files(self, request: LoRARequest) -> _Entry:
        form = self._form
        try:
            if not request.lora_path:
                raise ValueError("It has no lora_path, and this engine has no such adapter from update_lora.")
            stamp = stamp_of(request.lora_path)  # first, so that a change while reading shows later
            leaves = jax.tree.leaves(form.pack(read_layers(form.module, request.lora_path)))
        except ValueError as error:
            raise InvalidRequestError(f"The adapter {request.lora_name!r}: {error}", "lora_request") from None
        return _Entry(request, number := next(self._numbers), leaves, stamp, number)

    def _trim(self) -> None:
        """Drops the least recently used of those that can be read again and that no open request has."""
        limit = self._options.max_cpu_loras or self._options.max_loras + len(self._added)
        held = [entry for entry in list(self._entries.values()) if entry.leaves and entry.stamp is not None]
        if len(held) > limit:
            used = self._router().adapters_in_use()
            idle = sorted((e for e in held if e.request.key not in used), key=lambda e: e.last_used)
            for entry in idle[: len(held) - limit]:
                entry.leaves = None
