"""The experts that each token went to. They are kept by page as KV is, so a cached prefix brings its own."""

from collections.abc import Mapping, Sequence

import numpy as np

from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.values.messages import Routed
from pagejax.scheduler import ScheduledItem, StepPlan

Packed = Sequence[Sequence[tuple[int, ScheduledItem]]]  # each rank's items, behind their samples' numbers


def in_packed_order(plans: Sequence[StepPlan], samples: Mapping[str, Sample]) -> Packed:
    packed = []
    for plan in plans:
        by_slot = {item.slot: item for item in plan.scheduled}
        items = [*map(by_slot.__getitem__, plan.scheduled.decodes.slots), *plan.scheduled.chunks]
        packed.append([(samples[item.request_id].number, item) for item in items])
    return packed


class ExpertPages:
    def __init__(self, blueprint: Blueprint) -> None:
        self._page_size = blueprint.cache.page_size
        self._is_cached = blueprint.options.enable_prefix_caching
        # Each page is int16 [page_size, layers, per_token].
        self._pages: list[dict[int, np.ndarray]] = [{} for _ in range(blueprint.target.num_ranks)]
        self._host_tier: dict[int, np.ndarray] = {}

    def record(self, plans: Sequence[StepPlan], packed: Packed, experts: np.ndarray) -> list[Routed]:
        """Takes every step in order. `experts` has the tokens of all ranks, as they were packed."""
        self._copy_pages(plans)
        updates = []
        for pages, items, rows in zip(self._pages, packed, np.split(experts, len(plans)), strict=True):
            computed = []
            for number, item in items:
                own, rows = rows[: item.num_tokens].copy(), rows[item.num_tokens :]
                if self._is_cached:
                    self._write(pages, item, own)
                computed.append(Routed(number, item.start, own))
            for number, item in items:  # last, since its prefix may be from this very step
                if item.admitted and item.start:
                    cached = [pages[page] for page in item.pages[: -(-item.start // self._page_size)]]
                    updates.append(Routed(number, 0, np.concatenate(cached)[: item.start]))
            updates += computed
        return updates

    def _copy_pages(self, plans: Sequence[StepPlan]) -> None:
        """Of a page in several parts, only the first has experts."""
        host = self._host_tier
        for pages, plan in zip(self._pages, plans, strict=True):
            host |= {slot: pages[page].copy() for page, slot in plan.page_saves if page in pages}
        for pages, plan in zip(self._pages, plans, strict=True):
            pages |= {page: host[slot].copy() for slot, page in plan.page_loads if slot in host}

    def _write(self, pages: dict[int, np.ndarray], item: ScheduledItem, rows: np.ndarray) -> None:
        index, offset = divmod(item.start, self._page_size)
        while len(rows):
            if (page := item.pages[index]) not in pages:
                pages[page] = np.empty((self._page_size, *rows.shape[1:]), rows.dtype)
            own, rows = rows[: self._page_size - offset], rows[self._page_size - offset :]
            pages[page][offset : offset + len(own)] = own
            index, offset = index + 1, 0
