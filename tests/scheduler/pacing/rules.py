"""The limits of rules S9 and S10, and rule D7, as checks of one step, beside tests/scheduler/rules.py."""

import itertools
import math


def has_event(plans, kind):
    return any(event.kind == kind and event.reason for plan in plans for event in plan.events)


def step_ms(cost, num_tokens, chunks):
    """A rank's time for `(start, length)` chunks, if the step holds `num_tokens` and there is no window."""
    padded = min([b.num_tokens for b in cost.buckets if b.num_tokens >= num_tokens], default=num_tokens)
    pairs = sum(length * (start + (length + 1) // 2) for start, length in chunks)
    return cost.step_ms + cost.token_us * padded / 1e3 + cost.attention_ns * pairs / 1e6


def sizes_from(step, num_running):
    """The limits that the promise may choose from. The first is allowed whatever it costs."""
    config, cost = step.config, step.world.router.step_cost
    most = config.max_num_batched_tokens
    least = min(num_running + min(config.page_size, 16), most)
    sizes = [bucket.num_tokens for bucket in cost.buckets] if cost and cost.buckets else range(most)
    return [*(size for size in sizes if least <= size < most), most][: None if cost else 1]


def fair_limit(step):
    """Enough for the prefills up to the last one that passed another tenant."""
    passers = step.world.accounts.passers if step.world.accounts else ()
    orders = [entry.order for entry in step.rank_of if entry in passers and entry not in step.decoders]

    def wanted(row):
        if row.entry.order > max(orders):
            return 1
        return min([pause for pause in row.pauses if pause > row.start] + [len(row.entry.tokens)]) - row.start

    return max(sum(map(wanted, rows)) for rows in step.rows) if orders else math.inf


def sure_limit(step):
    return min(fair_limit(step), _surely_promised(step))


def _surely_promised(step):
    """The step may surely hold this many tokens: they fit even if each attends to the longest context."""
    config, cost = step.config, step.world.router.step_cost
    if not (config.max_inter_token_ms and step.decoders):
        return config.max_num_batched_tokens
    first, *larger = sizes_from(step, max(sum(not row.admitted for row in rows) for rows in step.rows))
    longest = max(len(entry.tokens) for entry in [*step.rank_of, *step.preempted, *step.decoders])

    def fits(size):
        return step_ms(cost, size, [(max(longest, size), 1)] * size) < config.max_inter_token_ms - 1e-6

    return max([first, *itertools.takewhile(fits, larger)])


def check_limits(step, plans):
    config, cost = step.config, step.world.router.step_cost
    num_tokens = max(sum(item.num_tokens for item in plan.scheduled) for plan in plans)  # drafts too
    assert num_tokens <= fair_limit(step), "S9: a later prefill lengthens the step of one that passed it"
    if not (config.max_inter_token_ms and step.decoders) and fair_limit(step) == math.inf:
        assert not has_event(plans, "limited"), "S10: a limit with nobody to protect"
        return
    for rows, plan in zip(step.rows, plans, strict=True):
        if sum(row.num_tokens for row in rows) + step.slack_in(rows) < config.max_num_batched_tokens:
            is_cut = any(not r.is_content and not step.is_background(r.entry, rows) for r in rows)
            assert not is_cut or has_event([plan], "limited"), "S10: a chunk was cut short without a reason"
    if not (config.max_inter_token_ms and any(entry in step.rank_of for entry in step.decoders)):
        return
    if num_tokens <= sizes_from(step, max(map(len, step.rows)))[0]:
        return
    assert cost, "S10: more than the least, at an unknown cost"
    for rows, plan in zip(step.rows, plans, strict=True):
        own = num_tokens if cost.buckets else sum(item.num_tokens for item in plan.scheduled)
        chunks = [] if any(config.windows) else [(row.start, row.num_tokens) for row in rows]
        assert step_ms(cost, own, chunks) <= config.max_inter_token_ms + 1e-6, "S10: the step takes too long"


def check_alignment(step, plans):
    world, limit = step.world, step.config.max_prefill_hold_steps
    rows, ranks = [row for rows in step.rows for row in rows], range(len(plans))
    prefilling = {step.rank_of[r.entry] for r in rows if not r.admitted and r.entry not in step.decoders}
    admitted = [row.entry for row in rows if row.admitted]
    queue = [entry for entry in step.waiting if entry not in step.preempted]
    if has_event(plans, "held"):
        assert not admitted, "D7: a request started during a hold"
        assert world.num_held_steps < limit, "D7: held for too long"
        assert any(row.entry in step.decoders for row in rows), "D7: held with nobody decoding"
        queue = [entry for entry in queue if not step.is_shut_out(entry)]
        flexible = [entry for entry in queue if entry.pin is None]
        heads = [next((entry for entry in queue if entry.pin == rank), None) for rank in ranks]
        for entry in filter(None, flexible[: len(ranks)] + heads):
            assert all(row.entry.tier <= entry.tier for row in rows), "D7: an urgent request was held"
            assert entry.rank is None, "D7: a preempted request was held"
        others = [rank for rank in ranks if rank not in prefilling]
        if len(flexible) >= len(others) and not any(heads) and not step.preempted:
            is_ready = all(step.surely_enters(flexible[0], rank, []) for rank in others)
            assert not is_ready, "D7: held although every rank could prefill"
    elif limit and admitted and step.decoders and not (prefilling or step.preempted):
        waited = admitted + queue
        are_equals = len({entry.tier for entry in [*step.rank_of, *queue]}) == 1
        if are_equals and world.num_held_steps < limit and all(entry.rank is None for entry in waited):
            assert len(waited) >= len(ranks), "D7: too few to prefill on every rank, and yet not held"
