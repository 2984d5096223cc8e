"""The public interface: `Scheduler`, and what bad input does."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

from pagejax.scheduler import Request, Router, Scheduler, SchedulerConfig


def test_one_request_from_start_to_end():
    scheduler = Scheduler(SchedulerConfig(num_pages=4))
    prompt = [1, 2, 3]
    scheduler.add(Request("a", prompt, max_tokens=8, stop_token_ids=[5]))
    prompt.clear()
    assert (scheduler.last_waiting(), scheduler.num_never_run) == ("a", 1)
    first, second = scheduler.schedule(), scheduler.schedule()
    assert first.scheduled == (("a", 0, 3, (0,), 1, 0, True),)
    assert second.scheduled == (("a", 3, 1, (0,), 1, 0, False),)
    assert (scheduler.commit(first, {"a": [5]}), scheduler.commit(second, {})) == (["a"], [])
    assert not scheduler.has_unfinished_requests()
    assert scheduler.stats().ranks[0].num_free_pages == 4


def test_scheduler_has_every_method_of_router():
    assert {name for name in vars(Router) if name[0] != "_"} <= set(vars(Scheduler))


def test_numpy_values_are_accepted():
    router = Router(SchedulerConfig(num_pages=np.int32(4), policy=lambda r: np.float32(r.priority)), 2)
    options = {"stop_token_ids": np.array([7, 8]), "dp_rank": np.int64(1), "dp_relax": np.False_}
    router.add(Request("a", np.arange(20), np.int64(3), np.int8(-1), **options))
    assert router.commit(router.schedule(), {"a": np.array([8], np.int32)}) == ["a"]


def test_the_scheduler_and_the_simulator_import_no_jax():
    code = "import sys, pagejax.runtime.cli.simulate.command\n"
    code += "sys.exit(bool({'jax', 'numpy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, env={"PYTHONPATH": os.pathsep.join(sys.path)})


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "request_id": [None, 3],
        "prompt_token_ids": [[], None, "abcd", b"abcd", [1.5], [-1], [2**31], [[1]], iter([1]), 7],
        "max_tokens": [-1, 1.5, None, True],
        "priority": [math.nan, "high", None, 10**400],
        "stop_token_ids": ["a", [None], 5],
        "arrival_time": [math.nan, math.inf, None, 10**400],
        "deadline": [math.nan, "soon"],
        "cache_salt": [1],
        "dp_rank": [-1, 0.5, "0"],
        "dp_relax": ["no"],
        "skip_reading_prefix_cache": [None],
    }.items(),
)
def test_a_bad_request_names_its_field(field, values):
    for value in values:
        with pytest.raises(ValueError, match=field):
            Request(**{"request_id": "a", "prompt_token_ids": [1], field: value})


@pytest.mark.parametrize(
    "options",
    [
        {"num_pages": 0},
        {"page_size": 1.5},
        {"max_num_seqs": 9, "max_num_batched_tokens": 8},
        {"policy": "lifo"},
        {"headroom_pages": -1},
        {"aging_seconds": math.nan},
        {"default_deadline_seconds": -1},
        {"max_background_prefill_tokens": 0},
        {"num_host_pages": 1, "enable_prefix_caching": False},
    ],
)
def test_a_bad_config_names_its_field(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SchedulerConfig(**{"num_pages": 4} | options)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ("priority", {"dp_rank": 2}, "dp_rank is 2.*ranks, 2"),
        ("priority", {"max_tokens": 65}, "65 tokens.*holds 64"),
        ("fcfs", {"priority": 1}, "fcfs policy has no priorities"),
        (lambda request: request.deadline, {}, "policy's key.*None"),
        (lambda request: (1, math.nan), {}, "policy's key.*nan"),
    ],
)
def test_check_and_add_refuse_alike_and_change_nothing(policy, options, message):
    router = Router(SchedulerConfig(num_pages=4, policy=policy), num_ranks=2)
    for method in (router.check, router.add):
        with pytest.raises(ValueError, match=message):
            method(Request("a", [1], **options))
    assert not router.has_unfinished_requests()


def test_keys_of_mixed_types_still_sort():
    keys = {"a": ("x", 1), "b": "x", "c": 2.5, "d": (1,)}
    scheduler = Scheduler(SchedulerConfig(num_pages=64, policy=lambda request: keys.pop(request.request_id)))
    for name in "abcd":
        scheduler.add(Request(name, [1]))
    assert [item.request_id for item in scheduler.schedule().scheduled] == list("cbda")


def test_misuse_is_refused_and_loses_nothing():
    scheduler = Scheduler(SchedulerConfig(num_pages=64))
    for name in "ab":
        scheduler.add(Request(name, [1], max_tokens=2))
    with pytest.raises(ValueError, match="'a' is in use"):
        scheduler.add(Request("a", [1]))
    first, second = scheduler.schedule(), scheduler.schedule()
    with pytest.raises(ValueError, match="two plans are in flight"):
        scheduler.schedule()
    tokens = {"a": [1], "b": [1]}
    with pytest.raises(ValueError, match="not the oldest plan"):
        scheduler.commit(second, tokens)
    for bad in ({}, {"b": []}, {"b": [1, 2]}, {"b": 1}, {"b": [0.5]}):
        with pytest.raises(ValueError, match=r"'b' samples|list of integer"):
            scheduler.commit(first, {"a": [1]} | bad)
    assert (scheduler.commit(first, tokens), scheduler.commit(second, tokens)) == ([], ["a", "b"])
    with pytest.raises(ValueError, match="not the oldest plan"):
        scheduler.commit(second, tokens)


def test_a_plan_keeps_its_pages_while_the_request_grows():
    scheduler = Scheduler(SchedulerConfig(num_pages=8, page_size=2))
    scheduler.add(Request("a", [1, 2, 3, 4], max_tokens=4))
    first, second = (scheduler.schedule().scheduled[0].pages for _ in range(2))
    assert (first, second) == ((0, 1), (0, 1, 2))
    assert (list(first), first[-1], first[1:], first[::-1], 2 in first) == ([0, 1], 1, (1,), (1, 0), False)
    with pytest.raises(IndexError):
        first[2]
