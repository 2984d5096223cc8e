"""The host tier: pages that the prefix cache evicted, kept in host memory for all ranks."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

from pagejax.scheduler.plan import StepPlan


class HostTier:
    """Maps page keys to host slots, least recently used first out, and lists the copies of a plan."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        # A plan's saves run before its loads, so a slot that it loads from is kept from being saved to.
        self._reserved: dict[bytes, int] = {}
        self._saves: dict[int, tuple[int, int]] = {}  # slot -> (rank, page); only the last save counts
        self._loads: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by rank

    def __contains__(self, key: bytes) -> bool:
        return key in self._slots or key in self._reserved

    def match(self, keys: Iterable[bytes]) -> int:
        """How many of the leading keys are here."""
        return sum(1 for _ in itertools.takewhile(self.__contains__, keys))

    def save(self, key: bytes, rank: int, page: int) -> None:
        if key in self:
            if key in self._slots:
                self._slots.move_to_end(key)
            return
        slot = len(self._slots) + len(self._reserved)
        if slot == self._num_slots:
            if not self._slots:
                return
            _, slot = self._slots.popitem(last=False)
        self._slots[key] = slot
        self._saves[slot] = (rank, page)

    def reserve(self, keys: Iterable[bytes]) -> list[int]:
        """The slots of `keys`, safe from saves until the plan is complete."""
        slots = []
        for key in keys:
            if key in self._slots:
                self._reserved[key] = self._slots.pop(key)
            slots.append(self._reserved[key])
        return slots

    def load(self, slots: Iterable[int], rank: int, pages: Iterable[int]) -> None:
        self._loads[rank].extend(zip(slots, pages, strict=False))

    def attach_copies(self, plans: Iterable[StepPlan]) -> tuple[StepPlan, ...]:
        """Completes one step's plans with the copies that were asked for while they were made."""
        saves = defaultdict(list)
        for slot, (rank, page) in self._saves.items():
            saves[rank].append((page, slot))
        plans = tuple(
            plan._replace(page_saves=tuple(saves[rank]), page_loads=tuple(self._loads[rank]))
            for rank, plan in enumerate(plans)
        )
        self._slots.update(reversed(self._reserved.items()))  # a prefix outlives what follows it
        self._reserved.clear()
        self._saves.clear()
        self._loads.clear()
        return plans

    def clear(self) -> None:
        self._slots.clear()
