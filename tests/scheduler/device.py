"""A fake accelerator that remembers which token was written to which place, and after which tokens."""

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

    def copy_pages(self, plans):
        saves = [
            ((r, page), ("host", slot)) for r, plan in enumerate(plans) for page, slot in plan.page_saves
        ]
        loads = [
            (("host", slot), (r, page)) for r, plan in enumerate(plans) for slot, page in plan.page_loads
        ]
        assert all(0 <= slot < self.config.num_host_pages for _, (_, slot) in saves), "host: no such slot"
        for copies in (saves, loads):
            assert len({target for _, target in copies}) == len(copies), "host: two copies to one place"
            for source, target in copies:
                for offset in range(self.config.page_size):
                    self.cells[*target, offset] = self.cells.get((*source, offset))

    def write(self, rank, item, salt, tokens, step):
        for position in range(item.start, item.start + item.num_tokens):
            self.cells[self._place(rank, item, position)] = (self._kv(salt, tokens, position), step)

    def read(self, rank, item, salt, tokens):
        """Attends to the whole context. Returns the step that wrote each position."""
        steps = []
        for position in range(item.start + item.num_tokens):
            kv, step = self.cells.get(self._place(rank, item, position)) or (None, None)
            assert kv == self._kv(salt, tokens, position), f"S7: {item} reads a wrong page at {position}"
            steps.append(step)
        return steps

    def _place(self, rank, item, position):
        page, offset = divmod(position, self.config.page_size)
        assert 0 <= item.pages[page] < self.config.num_pages, "S6: no such page"
        return rank, item.pages[page], offset

    def _kv(self, salt, tokens, position):
        return self.weights, salt, tokens[: position + 1]
