"""Everything that a caller can do to a router, as a Hypothesis state machine and as a seeded random walk."""

import random
import sys

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pagejax.scheduler import StepCost
from pagejax.scheduler.pacing.cost import BucketCost
from tests.scheduler.world import World

NUM_EXAMPLES, NUM_WALKS = 300, 600


def shortest_first(request):
    return request.max_tokens // 2, str(len(request.prompt_token_ids) % 2)


WORLDS = {
    "num_ranks": [2, 1, 3, 4, 1, 2],
    "num_pages": [4, 3, 6, 9, 16],
    "page_size": [2, 1, 4],
    "max_num_seqs": [2, 1, 3, 5, 1],
    "spare_tokens": [30, 0, 1, 4, 9],
    "policy": ["priority", "fcfs", "aging", "deadline", shortest_first],
    "headroom_pages": [0, 0, 1, 2],
    "cache": [(True, 0), (True, 0), (True, 2), (True, 8), (False, 0)],
    "max_background_prefill_tokens": [None, 1, 3],
}
# The windows of a page's parts, and the spare rows of a model with recurrent state.
ORDINARY = ((None,), None)
CACHES = {
    "windows": [
        ((None, 3), None),
        ((None, 2, 2, 2), None),
        ((None, 1, 5, 5), None),
        ((4,), None),
        ((3, 3), None),
    ],
    "states": [((None,), 0), ((None,), 1), ((None,), 6), ((None, 3, 3), 2)],
}
_COST = {"step_ms": 1, "token_us": 1000, "context_us": 0, "attention_ns": 1e5, "state_us": 0}
COSTS = [
    StepCost(**_COST),
    StepCost(**_COST | {"token_us": 200, "attention_ns": 4e5}),
    StepCost(**_COST, buckets=tuple(BucketCost(size, False) for size in (2, 4, 6, 8, 16, 64))),
    None,
]
# The rules that an option turns on.
FAIR = [{"policy": "fair"}, {"policy": "fair", "tenant_weights": {"a": 4, "b": 0.5}}]
PROMISES = [{"max_inter_token_ms": ms, "step_cost": cost} for ms in (3, 8, 12) for cost in COSTS]
HOLDS = [{"max_prefill_hold_steps": steps} for steps in (1, 3)]
ADAPTERS = [{"max_loras": count} for count in (1, 2)]
ROOMY = {"max_num_seqs": 5, "num_pages": 40}  # so that adapter slots are what runs out
SERVICES = {
    "adapters": [
        slots | other
        for slots in ADAPTERS
        for other in ({}, {}, ROOMY, ROOMY | {"num_ranks": 1}, FAIR[0], PROMISES[4], HOLDS[0])
    ],
    "fair": FAIR,
    "promise": PROMISES,
    "aligned": HOLDS,
    "all": [fair | promise | hold for fair in FAIR for promise in PROMISES for hold in HOLDS],
}
REQUESTS = {
    "stem": [0, 0, 1, 2],
    "stem_length": [0, 2, 4, 5, 8],
    "tail": [(), (0,), (1,), (2, 1), (1, 1, 0), (2, 0, 0, 1, 2)],
    "max_tokens": [4, 0, 1, 2, 7, 12],
    "priority": [0, 0, -1, 1, 2],
    "deadline": [None, 1, 4, 20],
    "stop_token_ids": [(), (), (), (1,)],
    "cache_salt": [None, None, None, "a", ""],
    "dp_rank": [0, None, 0, 1, 0, 2, 3, None],
    "dp_relax": [True, False, None, False],
    "skip_reading_prefix_cache": [False] * 7 + [True],
}


def one_of_each(choices):
    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})


class Driver:
    """Turns any choice of values into a legal call."""

    def __init__(self, spare_tokens, cache, kind=ORDINARY, service=None, **options):
        options |= service or {}
        if "max_prefill_hold_steps" in options:
            options["num_ranks"] = max(options["num_ranks"], 2)
        windows, spare_rows = kind
        self.world = World(
            max_num_batched_tokens=options["max_num_seqs"] + spare_tokens,
            enable_prefix_caching=cache[0],
            num_host_pages=cache[1],
            windows=windows,
            num_states=0 if spare_rows is None else options["max_num_seqs"] * (1 + cache[0]) + spare_rows,
            aging_seconds=3,
            default_deadline_seconds=6,
            **options,
        )

    def add(self, stem, stem_length, tail, max_tokens, priority, deadline, dp_rank, **options):
        world, config = self.world, self.world.config
        capacity, now = world.router.max_sequence_len, world.num_planned
        prompt = [stem] * stem_length + list(tail) or [stem]
        del prompt[capacity:]
        world.add(
            next(str(n) for n in range(len(world.live) + 1) if str(n) not in world.live),  # reuses ids
            prompt,
            min(max_tokens, capacity + 1 - len(prompt)),
            priority=0 if config.policy == "fcfs" else priority,
            arrival_time=now,
            deadline=deadline and now + deadline,
            adapter=(None, "x", "y", "x", "z")[(max_tokens + stem_length) % 5] if config.max_loras else None,
            tenant=(None, "a", "b")[(stem + len(tail)) % 3] if config.policy == "fair" else None,
            dp_rank=dp_rank and dp_rank % world.router.num_ranks,
            **options,
        )

    def flood(self, requests):
        """From one tenant at one priority, so that the later ones are its backlog."""
        for request in requests:
            self.add(**request | {"priority": 0, "stem": -len(request["tail"]) % 3})

    def step(self, overlap):
        """Plans a step. With `overlap` the previous one is still in flight, and both stay so."""
        in_flight = self.world.in_flight
        items = [item for plans, _ in in_flight for plan in plans for item in plan.scheduled]
        has_drafts = any(item.num_samples > 1 for item in items)
        while len(in_flight) > (overlap and not has_drafts):
            self.world.commit()
        self.world.schedule()

    def commit(self):
        if self.world.in_flight:
            self.world.commit()

    def drain(self, overlap):
        self.step(overlap=False)  # lands any plan with drafts
        self.world.drain(overlap)
        self.world.reset_prefix_cache()
        free = {rank.num_free_pages for rank in self.world.router.stats().ranks}
        assert free == {self.world.config.num_pages}, "S6: a part of a page leaked"

    def speculate(self, num_drafts, num_right):
        while self.world.in_flight:
            self.world.commit()
        drafters = () if self.world.config.num_states else self.world.live
        self.world.schedule(dict.fromkeys(drafters, (num_drafts, num_right)))


REQUEST = one_of_each(REQUESTS)
KINDS = [ORDINARY] * 9 + CACHES["windows"] + CACHES["states"]
WORLD = one_of_each(
    WORLDS | {"kind": KINDS, "service": [None] * 12 + FAIR + HOLDS + ADAPTERS + SERVICES["all"][::11]}
)


class SchedulerMachine(RuleBasedStateMachine):
    """Most rules bring arrivals and steps together: Hypothesis turns rules off at random, and idle ranks
    test little."""

    driver = None

    @initialize(options=WORLD, requests=st.lists(REQUEST, min_size=3, max_size=6))
    def create(self, options, requests):
        self.driver = Driver(**options)
        for request in requests:
            self.driver.add(**request)

    @rule(requests=st.lists(REQUEST, max_size=3), overlap=st.booleans())
    def add_and_step(self, requests, overlap):
        for request in requests:
            self.driver.add(**request)
        self.driver.step(overlap)

    @rule(request=REQUEST)
    def step_and_add(self, request):
        self.driver.step(overlap=True)
        self.driver.add(**request)

    @rule(request=REQUEST)
    def commit_and_add(self, request):
        self.driver.commit()
        self.driver.add(**request)

    @rule(num_drafts=st.sampled_from(range(1, 6)), num_right=st.sampled_from(range(6)))
    def speculate(self, num_drafts, num_right):
        self.driver.speculate(num_drafts, num_right)

    @rule(number=st.sampled_from(range(6)))
    def abort(self, number):
        self.driver.world.abort(str(number))

    @rule(action=st.sampled_from([World.reset_prefix_cache, World.swap_weights]))
    def invalidate(self, action):
        action(self.driver.world)

    @precondition(lambda self: self.driver.world.config.max_loras)
    @rule(name=st.sampled_from("xy"), keep_kv=st.booleans())
    def replace_adapter(self, name, keep_kv):
        self.driver.world.replace_adapter(name, keep_kv)

    def teardown(self):
        if self.driver and not sys.exception():
            self.driver.drain(overlap=True)


def run_machine(max_examples, shrink=True):
    phases = [hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrink
    settings = hypothesis.settings(
        max_examples=max_examples,
        stateful_step_count=15,
        derandomize=True,
        database=None,
        deadline=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(SchedulerMachine, settings=settings)


def random_walk(seed, caches=None, service=None):
    """The same moves with even odds and no shrinking, which reaches rare states sooner."""
    rng = random.Random(seed)

    def pick(choices):
        return {name: rng.choice(values) for name, values in choices.items()}

    options = pick(WORLDS) | (pick({"kind": CACHES[caches]}) if caches else {})
    if service:
        options |= pick({"kind": KINDS, "service": SERVICES[service], "spare_tokens": [30, 9, 4]})
    driver = Driver(**options)
    world = driver.world
    moves = {
        lambda: len(world.live) < 12 and driver.add(**pick(REQUESTS)): 30,
        lambda: driver.step(overlap=rng.random() < 0.7): 40,
        driver.commit: 10,
        lambda: driver.speculate(rng.randint(1, 5), rng.randint(0, 5)): 8,
        lambda: world.abort(str(rng.randrange(6))): 5,
        world.reset_prefix_cache: 1,
        world.swap_weights: 1,
    }
    if world.config.max_loras:
        moves[lambda: world.replace_adapter(rng.choice("xxy"), keep_kv=rng.random() < 0.5)] = 4
    if world.config.policy == "fair":
        moves[lambda: len(world.live) < 12 and driver.flood([pick(REQUESTS) for _ in range(10)])] = 2
    for move in rng.choices(list(moves), list(moves.values()), k=80):
        move()
    driver.drain(overlap=rng.random() < 0.5)
