"""Rule S9 restated: every key is worked out afresh from the whole history of its priority."""

import collections

LONG_QUEUE, WATCHFUL_STEPS = 64, 4096


class Accounts:
    def __init__(self, config, num_ranks):
        self.long_queue = min(LONG_QUEUE, config.max_num_seqs) * num_ranks
        self.weights = config.tenant_weights or {}
        self.histories = collections.defaultdict(list)  # by priority, since nothing of it was open
        self.cached = {}  # at each entry's first admission
        self.passers = set()  # they entered ahead of the latest start, which was another tenant's
        self.backlog = set()
        self.light_until = {}  # by priority and tenant, a step

    def key(self, request):
        """The key of a request that arrives now, and what its tenant pays in advance."""
        history = self.histories[request.priority]
        finish = used = guessed = 0
        starts, charges = {}, {}
        for kind, entry, *numbers in history:
            if entry.request.tenant != request.tenant:
                continue
            if kind == "arrived":
                now, charges[entry] = numbers
                finish = max(finish, now) + charges[entry] / self._weight(request)
                starts[entry] = entry.order[0][1]
            elif kind == "ended":
                finish += (numbers[0] - charges[entry]) / self._weight(request)
                del starts[entry]
                if entry in self.cached:
                    used, guessed = 0.9 * used + numbers[0], 0.9 * guessed + guess(entry.request)
        charge = guess(request) * (max(used / guessed, 1 / 8) if guessed else 1)
        return (request.priority, max(finish, now_in(history), *starts.values())), charge

    def arrived(self, entry, charge, step):
        history = self.histories[entry.tier]
        history.append(("arrived", entry, now_in(history), charge))
        own = {e for _, e, *_ in history if e.request.tenant == entry.request.tenant and not e.ended}
        if len(queued := own - self.cached.keys()) > self.long_queue:
            self.backlog |= queued
        self.light_until[entry.tier, entry.request.tenant] = (
            0 if own & self.backlog else step + WATCHFUL_STEPS
        )

    def is_background(self, entry, step):
        return entry in self.backlog and step < max(self.light_until.values())

    def started(self, entry, num_cached):
        self.cached[entry] = num_cached
        history = self.histories[entry.tier]
        history.append(("started", entry))
        started = [other for kind, other, *_ in reversed(history) if kind == "started"]
        if max(started, key=lambda other: other.order[0]).request.tenant != entry.request.tenant:
            self.passers.add(entry)

    def ended(self, entry):
        num_prompt = len(entry.request.prompt_token_ids)
        reached = num_prompt + len(entry.output) if entry.output else min(entry.num_scheduled, num_prompt)
        history = self.histories[entry.tier]
        history.append(("ended", entry, max(reached - self.cached.get(entry, 0), 0)))
        if all(other.ended for _, other, *_ in history):
            history.clear()

    def _weight(self, request):
        return self.weights.get(request.tenant, 1)


def guess(request):
    return len(request.prompt_token_ids) + min(request.max_tokens, 1024)


def now_in(history):
    """The latest start, leaving out as many of the last admissions as half the requests under way."""
    now, starts, under_way = 0, [], set()
    for kind, entry, *_ in history:
        if kind == "started":
            starts.append(entry.order[0][1])
            under_way.add(entry)
            now = max([now, *starts[: len(starts) - len(under_way) // 2]])
        elif kind == "ended":
            under_way.discard(entry)
    return now
