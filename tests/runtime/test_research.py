"""The engine beside a trainer: its mesh, its arrays, live updates, sleep and Orbax."""

import asyncio
import gc
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax import LLM, InvalidRequestError, SamplingParams
from pagejax.runtime.device.setup.mesh import devices_and_sizes
from tests.support.engines import (
    assert_greedy,
    compilations,
    drain,
    generate,
    greedy,
    output_logits,
    prompt,
    small_llm,
    tokens_of,
)
from tests.support.tiny import EOS_TOKEN_ID, write_tiny_checkpoint


@pytest.fixture(scope="module")
def other(dense):
    """The dense model with other weights."""
    return dense.with_params(jax.tree.map(lambda x: jnp.asarray(np.roll(x, 1, axis=0)), dense.params))


@pytest.fixture(scope="module")
def _own(folder):
    return small_llm(folder, num_pages=32, skip_tokenizer_init=True)


@pytest.fixture
def own(_own, dense):
    _own.update_params(dense.params)
    _own.wake_up()
    return _own


def device_bytes():
    shards = (shard.data for array in jax.live_arrays() for shard in array.addressable_shards)
    return sum({data.unsafe_buffer_pointer(): data.nbytes for data in shards}.values())


def test_a_swap_forgets_the_cache_and_compiles_nothing(own, dense, other):
    assert_greedy(dense, before := generate(own, prompt(1, 14), greedy(6)), 6)
    with compilations() as compiled:
        own.update_params(other.params)
        after = generate(own, prompt(1, 14), greedy(6))
    assert (compiled, after[0].num_cached_tokens) == ([], 0)
    assert after[0].weight_version == before[0].weight_version + 1
    assert_greedy(other, after, 6)
    assert tokens_of(after) != tokens_of(before)


def test_open_requests_keep_their_tokens_and_go_on_under_the_new_weights(own, dense, other):
    own.engine.add_request("a", prompt(1, 6), greedy(12))
    own.engine.add_request("short", prompt(2, 6), greedy(4))
    for _ in range(3):
        own.engine.step()
    own.update_params(other.params)  # the fourth step is in flight
    finished = drain(own.engine)
    tokens = finished["a"].outputs[0].token_ids
    assert tokens[:4] == output_logits(dense, finished["a"]).argmax(-1)[:4].tolist()
    assert tokens[4:] == output_logits(other, finished["a"]).argmax(-1)[4:].tolist()
    assert_greedy(dense, [finished["short"]], 4)


def test_a_wrong_tree_changes_nothing(own, dense, other):
    for change, message in (
        ({"norm": {}}, r"lacks norm\.weight"),
        ({"extra": np.zeros(2)}, "no place for extra"),
        ({"norm": {"weight": np.zeros(3)}}, r"shape \(3,\) instead of \(64,\)"),
        ({"norm": {"weight": np.zeros(64, int)}}, "array of floats"),
    ):
        with pytest.raises(ValueError, match=message):
            own.update_params(other.params | change)
    assert_greedy(dense, generate(own, prompt(1, 5), greedy(4)), 4)


def test_donated_weights_are_an_error_until_the_next_update(own, dense):
    mine = jax.tree.map(jnp.copy, dense.params)
    own.update_params(mine)
    assert (
        own.params["norm"]["weight"].unsafe_buffer_pointer() == mine["norm"]["weight"].unsafe_buffer_pointer()
    )
    generate(own, prompt(1, 5), greedy(4))
    mine = jax.jit(lambda params: jax.tree.map(lambda x: x + 0, params), donate_argnums=0)(mine)
    with pytest.raises(RuntimeError, match=r"donated.*update_params"):
        generate(own, prompt(1, 5), greedy(4))
    own.update_params(mine)
    assert_greedy(dense, generate(own, prompt(1, 5), greedy(4)), 4)


def test_the_tree_that_it_hands_out_is_a_copy_and_its_arrays_are_watched(folder):
    with small_llm(folder, num_pages=8, max_num_seqs=1) as llm:
        params = llm.params
        params["norm"].pop("weight").delete()
        with pytest.raises(RuntimeError, match="update_params"):
            generate(llm, prompt(1, 5), greedy(4))
        llm.sleep(level=2)
        llm.wake_up()
        llm.params["norm"].clear()
        assert "weight" in llm.params["norm"]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    ("names", "axis_type"),
    [
        (("fsdp", "tp"), AxisType.Explicit),
        pytest.param(("model", "replica"), AxisType.Auto, marks=pytest.mark.slow),
    ],
)
def test_the_callers_mesh_under_any_names(folder, dense, other, names, axis_type):
    mesh = jax.make_mesh((2, 2), names, (axis_type,) * 2, devices=jax.devices()[-4:])
    first, second = (jax.device_put(model.params, NamedSharding(mesh, P(names))) for model in (dense, other))
    prompts = [prompt(1, 7), prompt(2, 7)]
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"):
        llm = small_llm(folder, params=first, mesh=mesh, num_pages=16, max_num_seqs=1)
        before = generate(llm, prompts, greedy(4))
        with compilations() as compiled:
            llm.update_params(second)
            after = generate(llm, prompts, greedy(4))
    assert compiled == []
    assert [output.metrics.dp_rank for output in after] == [0, 1]
    assert llm.params["embed_tokens"]["weight"].sharding.device_set == set(mesh.devices.flat)
    assert_greedy(dense, before, 4)
    assert_greedy(other, after, 4)
    jax.tree.map(np.testing.assert_array_equal, first, dense.params)
    assert devices_and_sizes(None, first, {"tensor_parallel_size": 2}) == devices_and_sizes(mesh, None, {})
    with pytest.raises(ValueError, match="4 devices"):
        LLM(folder, mesh=mesh, tensor_parallel_size=3)


def test_sleep_frees_memory_and_waking_brings_it_back(folder, dense, other):
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(dense.params))
    cache_bytes = 1000 * 4 * 2 * 2 * 4 * 16 * 4
    with small_llm(folder, num_pages=1000, max_num_seqs=1) as llm:
        llm.engine.add_request("a", prompt(1, 6), greedy(6))
        llm.engine.step()
        gc.collect()  # or freeing an earlier test's engine could pass for sleep
        awake = device_bytes()
        llm.sleep()
        assert (dozing := device_bytes()) <= awake - cache_bytes
        with pytest.raises(RuntimeError, match="wake_up"):
            llm.engine.step()
        llm.sleep(level=2)
        assert device_bytes() <= dozing - weight_bytes
        llm.wake_up()
        assert_greedy(dense, drain(llm.engine).values(), 6)

        llm.sleep(level=2)
        llm.update_params(other.params)
        llm.wake_up()
        assert_greedy(other, generate(llm, prompt(1, 6), greedy(6)), 6)
        llm.sleep(level=2)
        with pytest.raises(RuntimeError, match="update_params before wake_up"):
            llm.wake_up()
        llm.update_params(jax.device_get(other.params))
        llm.wake_up()
    assert device_bytes() <= awake - cache_bytes - weight_bytes
    with pytest.raises(RuntimeError, match="closed"):
        generate(llm, "a", greedy(1))


def test_arrays_in_and_tokens_out(own, dense):
    ids = np.array([prompt(1, 5), prompt(2, 5)])
    for prompts in (
        ids,
        jnp.asarray(ids),
        list(ids),
        [{"prompt_token_ids": jnp.asarray(row)} for row in ids],
    ):
        outputs = generate(own, prompts, greedy(np.int64(3)), priority=np.array([1, 0]))
        assert [output.prompt_token_ids for output in outputs] == ids.tolist()
        assert_greedy(dense, outputs, 3)
    assert tokens_of(generate(own, ids[0], SamplingParams(logit_bias={EOS_TOKEN_ID: 100}))) == [
        [EOS_TOKEN_ID]
    ]
    with pytest.raises(InvalidRequestError, match="token ids"):
        generate(own, "text", greedy(1))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_engine_clean(own, dense):
    prompts = [prompt(index, 20) for index in range(4)]
    generate(own, prompts, greedy(12))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(0.002, 0.03, 15):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 1)  # again, if a finaliser swallowed it
                generate(own, prompts * 50, greedy(100))
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not own.engine.has_unfinished_requests()
            assert own.engine.stats().ranks[0].num_held_pages == 0
            assert_greedy(dense, generate(own, prompts[0], greedy(5)), 5)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_it_works_inside_a_running_event_loop(own, dense):
    async def cell():
        return generate(own, prompt(1, 5), greedy(3))

    assert_greedy(dense, asyncio.run(cell()), 3)


def test_saved_weights_open_on_another_mesh(own, other, tmp_path):
    own.update_params(other.params)
    own.save(tmp_path / "saved")
    with pytest.raises(ValueError, match="already holds"):
        own.save(tmp_path / "saved")
    restored = small_llm(tmp_path / "saved", max_num_seqs=1, tensor_parallel_size=min(2, jax.device_count()))
    assert_greedy(other, generate(restored, "with its tokenizer", greedy(4)), 4)


def test_saving_keeps_the_tokenizer_in_use(folder, tmp_path):
    template = write_tiny_checkpoint(tmp_path / "other") / "chat_template.jinja"
    template.write_text("{{ messages[0].content }}!")
    small_llm(folder, tokenizer=template.parent, num_pages=8).save(tmp_path / "saved")
    assert small_llm(tmp_path / "saved", num_pages=8).get_tokenizer().chat_template == template.read_text()
