"""Which pages a request holds, by S5 and S6 alone. A place is a (part, index of the page)."""

import re


def first_page(config, part, position):
    window = config.windows[part]
    return max(0, position - window + 1) // config.page_size if window else 0


def places_needed(config, position, num_tokens):
    """Of a request whose windows stand at `position`."""
    places = set()
    for part, window in enumerate(config.windows):
        first, end = first_page(config, part, position), config.pages_for(num_tokens)
        if window:
            end = min(end, first + config.pages_for(window - 1 + config.max_num_batched_tokens) + 1)
        places |= {(part, index) for index in range(first, end)}
    return places


def window_position(config, entry):
    """Where a running request's windows stand in the next plan. Plain decodes move them once a page."""
    was_plain_decode = entry.item.start >= entry.num_admitted_tokens and entry.item.num_tokens == 1
    stays = was_plain_decode and entry.num_scheduled % config.page_size
    return entry.window_position if stays else entry.num_scheduled


def kept(config, entry):
    """The ids by place that a running request still holds once its windows have moved."""
    position = window_position(config, entry)
    return {at: page for at, page in entry.held.items() if at[1] >= first_page(config, at[0], position)}


def held_in(config, entry, item, plan):
    """The ids by place that a request holds in this plan."""
    position = item.start if item.admitted else window_position(config, entry)
    held = {} if item.admitted else kept(config, entry)
    held |= {(0, i): item.pages[i] for i in range(first_page(config, 0, position), len(item.pages))}
    for slot, index, first_part, ids in plan.new_parts:
        if slot == item.slot:
            new = {(part, index): page for part, page in enumerate(ids, first_part)}
            assert not new.keys() & held.keys(), "S6: a page that it holds was replaced"
            held |= new
    return held


def pauses_in(plan, request_id):
    """The positions at which the plan's events say that a newly admitted request will pause."""
    reason = next(e.reason for e in plan.events if e.request_id == request_id and e.kind != "placed")
    return [int(number) for number in re.findall(r"\d+", reason.partition("pauses for a snapshot at")[2])]
