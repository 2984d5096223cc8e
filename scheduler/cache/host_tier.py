"""The host tier: pages that the prefix cache evicted, kept in host memory for all ranks."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from pagejax.scheduler.plan import StepPlan


class HostTier:
    """Maps page keys to a host slot for each part, least recently used first out. Lists a plan's copies."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[bytes, list[int]] = OrderedDict()
        self._num_touched = 0  # the slots from here on are free, as are those in `_free`
        self._free: list[int] = []
        # A plan's saves run before its loads, so a slot that it loads from is kept from being saved to.
        self._reserved: dict[bytes, list[int]] = {}
        self._saves: dict[int, tuple[int, int]] = {}  # slot -> (rank, page); only the last save counts
        self._loads: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by rank

    def __contains__(self, key: bytes) -> bool:
        return key in self._slots or key in self._reserved

    def save(self, key: bytes, rank: int, parts: Sequence[int]) -> None:
        if key in self:
            if key in self._slots:
                self._slots.move_to_end(key)
            return
        while len(self._free) < len(parts):
            if self._num_touched < self._num_slots:
                self._free.append(self._num_touched)
                self._num_touched += 1
            elif self._slots:
                self._free += self._slots.popitem(last=False)[1]
            else:
                return
        self._slots[key] = slots = [self._free.pop() for _ in parts]
        self._saves.update((slot, (rank, part)) for slot, part in zip(slots, parts, strict=True))

    def reserve(self, keys: Iterable[bytes]) -> list[list[int]]:
        """The slots of `keys`, safe from saves until the plan is complete."""
        slots = []
        for key in keys:
            if key in self._slots:
                self._reserved[key] = self._slots.pop(key)
            slots.append(self._reserved[key])
        return slots

    def load(self, slots: Iterable[int], rank: int, parts: Iterable[int]) -> None:
        self._loads[rank].extend(zip(slots, parts, strict=True))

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
        self._num_touched, self._free = 0, []
