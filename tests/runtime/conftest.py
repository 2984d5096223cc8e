import jax
import pytest

from pagejax.models import load_model
from tests.support.agent import agent_checkpoint, agent_server  # noqa: F401 (fixtures)
from tests.support.compiling import _compile_quickly  # noqa: F401 (a fixture)
from tests.support.engines import small_llm
from tests.support.servers import checkpoint, client, server, start_server  # noqa: F401 (fixtures)
from tests.support.tiny import write_tiny_checkpoint


@pytest.fixture(scope="session", autouse=True)
def _subprocesses_compile_quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def dense(folder):
    return load_model(folder)


@pytest.fixture(scope="session")
def _llm(folder):
    return small_llm(folder, num_pages=128)


@pytest.fixture
def llm(_llm):
    """Ample pages. It is shared, since compiling is most of a test's time."""
    yield from _shared(_llm)


@pytest.fixture(scope="session")
def _tight(folder):
    return small_llm(folder, num_pages=12)


@pytest.fixture
def tight(_tight):
    """48 tokens of cache, so that a few requests preempt each other."""
    yield from _shared(_tight)


@pytest.fixture(scope="session")
def _two_ranks(folder):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    return small_llm(folder, num_pages=32, data_parallel_size=2)


@pytest.fixture
def two_ranks(_two_ranks):
    yield from _shared(_two_ranks)


def _shared(llm):
    llm.engine.reset()
    llm.engine.step()
    yield llm
    assert not llm.engine.has_unfinished_requests()
    assert all(rank.num_held_pages == 0 for rank in llm.engine.stats().ranks)
