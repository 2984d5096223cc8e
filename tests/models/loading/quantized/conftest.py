import functools

import pytest

from tests.models.loading.quantized.cases import write_case


@pytest.fixture(scope="session")
def packed_folder(tmp_path_factory):
    """Gives the checkpoint of a case. It is shared: a test that edits one writes its own."""
    return functools.cache(lambda case: write_case(tmp_path_factory.mktemp(case), case))
