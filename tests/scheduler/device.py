"""A fake accelerator that remembers which token was written to which place, and after which tokens.

Like a real one it keeps page tables and rows of state by slot, and never clears them.
"""

import zlib

VOCABULARY = 3


def next_token(context):
    """The fake model. A small vocabulary makes requests share prefixes and hit stop tokens by chance."""
    return zlib.crc32(bytes(context)) % VOCABULARY


def solo_output(request):
    """What the request generates with no scheduler at all."""
    tokens = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


class Device:
    def __init__(self, config):
        self.config = config
        self.weights = 0
        self.cells = {}  # (rank or "host", page or slot, offset) -> (KV, the step that computed it)
        self.tables = {}  # (rank, slot, part, index of the page) -> page
        self.states = {}  # (rank, row) -> (state, the step that computed it)
        self.rows = {}  # (rank, slot) -> the row that it updates

    def copy_pages(self, plans):
        saves = [
            ((r, page), ("host", slot)) for r, plan in enumerate(plans) for page, slot in plan.page_saves
        ]
        loads = [
            (("host", slot), (r, page)) for r, plan in enumerate(plans) for slot, page in plan.page_loads
        ]
        num_slots = self.config.num_host_pages * len(self.config.windows)
        assert all(0 <= slot < num_slots for _, (_, slot) in saves), "host: no such slot"
        for copies in (saves, loads):
            assert len({target for _, target in copies}) == len(copies), "host: two copies to one place"
            for source, target in copies:
                for offset in range(self.config.page_size):
                    self.cells[*target, offset] = self.cells.get((*source, offset))

    def update_tables(self, rank, plan):
        for slot, index, first_part, ids in plan.new_parts:
            self.tables |= {(rank, slot, part, index): page for part, page in enumerate(ids, first_part)}

    def write(self, rank, item, salt, tokens, step):
        for part in range(len(self.config.windows)):
            for position in range(item.start, item.start + item.num_tokens):
                self.cells[self._place(rank, item, part, position)] = (
                    (part, self._kv(salt, tokens, position)),
                    step,
                )

    def read(self, rank, item, salt, tokens):
        """Attends to all that each part sees. Returns the steps that wrote what the item found there."""
        steps = []
        for part, window in enumerate(self.config.windows):
            for position in range(
                max(0, item.start - window + 1) if window else 0, item.start + item.num_tokens
            ):
                kv, step = self.cells.get(self._place(rank, item, part, position)) or (None, None)
                expected = part, self._kv(salt, tokens, position)
                assert kv == expected, f"S7: {item} reads a wrong page at {position} in part {part}"
                steps += [step] * (position < item.start)
        return steps

    def move_states(self, rank, plan):
        """The row that each slot reads in this step."""
        if not self.config.num_states:
            assert not plan.state_moves
            return {}
        sources = {item.slot: self.rows.get((rank, item.slot)) for item in plan.scheduled}
        for slot, source, target in plan.state_moves:
            assert 0 <= target < self.config.num_states and slot in sources, "S6: no such state"
            sources[slot], self.rows[rank, slot] = source, target
        for slot in sources:
            used = {
                row for other in sources if other != slot for row in (sources[other], self.rows[rank, other])
            }
            assert self.rows[rank, slot] not in used, "S6: a state is written while another request uses it"
        return sources

    def recur(self, rank, item, source, salt, tokens, step):
        """Returns the step that wrote the state it starts from, in a list."""
        state, written = self.states.get((rank, source)) or (None, None)
        expected = self._kv(salt, tokens, item.start - 1) if item.start else None
        assert state == expected and (item.start or source is None), f"S7: {item} reads a wrong state"
        end = item.start + item.num_tokens
        self.states[rank, self.rows[rank, item.slot]] = self._kv(salt, tokens, end - 1), step
        return [written] * bool(item.start)

    def _place(self, rank, item, part, position):
        index, offset = divmod(position, self.config.page_size)
        page = self.tables.get((rank, item.slot, part, index), -1) if part else item.pages[index]
        assert 0 <= page < self.config.num_parts, "S6: no such page"
        return rank, page, offset

    def _kv(self, salt, tokens, position):
        return self.weights, salt, tokens[: position + 1]
