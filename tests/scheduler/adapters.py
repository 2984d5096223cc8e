"""Rules A1 to A3 by plain counting. An entry here is a request of the ledger in world.py."""


def held_by(entries):
    return {entry.request.adapter for entry in entries} - {None}


def fits(config, entry, others):
    return len(held_by([entry, *others])) <= config.max_loras


def is_closed(config, entry, rows):
    """Whether those ahead of `entry` among a rank's rows leave it no adapter slot."""
    return not fits(config, entry, [row.entry for row in rows if row.entry.order < entry.order])


def in_the_way(config, entry, rows):
    """The rows that `entry` evicts for an adapter slot, on a rank that is not closed to it."""
    if fits(config, entry, [row.entry for row in rows]):
        return []
    last = list(dict.fromkeys(row.entry.request.adapter for row in rows if held_by([row.entry])))[-1]
    return [row for row in rows if row.entry.request.adapter == last]


def is_unseated(config, victim, rows, victims):
    """Whether the adapters ahead of `victim` are too many to leave its own a slot."""
    ahead = [entry for entry in [*(row.entry for row in rows), *victims] if entry.order < victim.order]
    own, staying = held_by([victim]), held_by(row.entry for row in rows if not row.admitted)
    return bool(own - staying) and len(held_by(ahead) - own) >= config.max_loras


class Bank:
    """The fake device's adapter slots. It loads what a plan says, and never clears anything."""

    def __init__(self, config):
        self.config = config
        self.contents = {}  # (rank, adapter slot) -> adapter
        self.table = {}  # (rank, slot) -> adapter slot
        self.num_loads = 0

    def update(self, rank, plan):
        admitted = [item.slot for item in plan.scheduled if item.admitted and self.config.max_loras]
        assert sorted(use.slot for use in plan.adapters) == sorted(admitted), (
            "A1: an entry for each admission"
        )
        for slot, adapter, adapter_slot in plan.adapters:
            self.table[rank, slot] = adapter_slot
            if adapter is not None and self.contents.get((rank, adapter_slot)) != adapter:
                assert 0 <= adapter_slot < self.config.max_loras, "A1: no such adapter slot"
                self.contents[rank, adapter_slot] = adapter
                self.num_loads += 1
        held = [adapter for (own, _), adapter in self.contents.items() if own == rank]
        assert len(held) == len(set(held)), "A1: an adapter was loaded although a slot had it"

    def read(self, rank, item):
        return self.contents.get((rank, self.table.get((rank, item.slot))))
