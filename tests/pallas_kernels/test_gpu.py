"""Which dialect serves which card under which JAX. None of this needs either dialect."""

import ast
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.device.mosaic import race
from pagejax.pallas_kernels import gpu, new_kv_cache
from pagejax.pallas_kernels.attention.backends import choose_backend, resolve_backend
from pagejax.pallas_kernels.matmul.grouped import grouped_matmul
from tests.compile_check.cards import CARDS, Card
from tests.pallas_kernels.attention.cases import needs

ROOT = Path(__file__).parents[2]
CARDS = CARDS | {
    "t4": Card("Tesla T4", 40, "gpu", "7.5", 64),
    "a10g": Card("NVIDIA A10G", 80, "gpu", "8.6", 99),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", 82, "gpu", "8.6", 99),
}


@pytest.fixture
def pretend(monkeypatch):
    def pretend(version, card, proven=()):
        monkeypatch.setattr(jax, "__version__", version)
        monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
        monkeypatch.setattr(gpu, "_proven", lambda: {CARDS[name].device_kind: {} for name in proven})
        return CARDS[card].tracing()

    return pretend


@pytest.mark.parametrize(
    ("version", "card", "proven", "expected"),
    [
        ("0.10.2", "h100", ["h100"], "triton"),
        ("0.11.2", "h100", [], "triton"),
        ("0.11.2", "h100", ["h100"], "mosaic"),
        ("0.11.2", "a100", ["h100"], "triton"),
        ("0.12.1", "l40s", [], "triton"),
        ("0.12.2", "l40s", [], "mosaic"),
    ],
)
def test_auto_takes_mosaic_only_where_it_is_proven_or_alone(pretend, version, card, proven, expected):
    with pretend(version, card, proven):
        assert resolve_backend("auto", "gpu") == expected


@needs("mosaic")
@pytest.mark.parametrize(
    ("version", "page_size", "dtype", "expected"),
    [
        ("0.11.2", None, "bfloat16", "mosaic"),
        ("0.11.2", 16, "int8", "mosaic"),
        ("0.11.2", 8, "bfloat16", "triton"),
        ("0.11.2", 16, "float32", "triton"),
        ("0.12.2", 16, "float32", "mosaic"),  # which then names the cure
    ],
)
def test_on_a_proven_card_auto_still_serves_what_triton_did(pretend, version, page_size, dtype, expected):
    with pretend(version, "h100", ["h100"]):
        assert choose_backend("auto", "gpu", page_size, jnp.dtype(dtype)) == expected


@pytest.mark.parametrize(
    ("backend", "version", "card", "cure"),
    [
        ("mosaic", "0.10.2", "h100", "needs jax 0.11.2 or later, and this is 0.10.2. Upgrade jax"),
        ("mosaic", "0.11.1", "h100", "needs jax 0.11.2 or later"),
        ("mosaic", "0.12.2", "t4", "Ampere or later, and this is a Tesla T4. Use the xla backend"),
        ("triton", "0.12.2", "h100", "no Triton dialect. Use the mosaic backend"),
        *(
            ("triton", version, card, f"for the {CARDS[card].device_kind}. Install 'jax>=0.11.2'")
            for version in ("0.11.0", "0.11.1")
            for card in ("l40s", "a10g", "rtx3090", "rtx5090")
        ),
    ],
)
def test_a_bad_pair_of_jax_and_card_is_refused_with_its_cure(pretend, backend, version, card, cure):
    with pretend(version, card):
        with pytest.raises(ValueError, match=cure):
            new_kv_cache(4, 16, 2, 64, jnp.bfloat16, backend)
        with gpu.attention_backend(backend), pytest.raises(ValueError, match=cure):
            grouped_matmul(np.zeros((8, 64)), np.zeros((1, 64, 64)), np.int32([8]), "gpu")


@pytest.mark.parametrize(("version", "card"), [("0.11.0", "h100"), ("0.11.1", "a100"), ("0.11.2", "l40s")])
def test_the_neighbouring_pairs_are_not_refused(pretend, version, card):
    with pretend(version, card):
        assert gpu.why_unusable("triton") is None


PASSED = {"platform": "gpu", "toy": False, "passed": 80}


@pytest.mark.parametrize(
    ("tests", "speeds", "reason"),
    [
        (PASSED, {"decode": 0.97, "prefill": 1.3}, None),
        (PASSED, {"decode": 0.9, "prefill": 1.5}, "decode runs at 0.90 of Triton's speed"),
        (PASSED, {"decode": 0.97, "prefill": 1.01}, "Triton is faster on average"),
        (PASSED, {}, "this JAX has no Triton to race"),
        *(
            (PASSED | change, {"decode": 2}, "the part mosaic.tests has not passed on the card in this run")
            for change in ({"error": "1 failed"}, {"platform": "cpu"}, {"toy": True}, {"passed": 0})
        ),
    ],
)
def test_the_report_proves_only_a_card_that_passed_and_won(tests, speeds, reason):
    assert race.why_unproven(tests, speeds) == reason


def test_auto_follows_what_the_report_records(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "PROVEN_PATH", shutil.copyfile(gpu.PROVEN_PATH, tmp_path / "proven.json"))
    monkeypatch.setattr(gpu, "_proven", gpu._proven.__wrapped__)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    for evidence, expected in [({"tests_passed": 80}, "mosaic"), (None, "triton")]:
        race.record(CARDS["h100"].device_kind, evidence)
        with CARDS["h100"].tracing():
            assert resolve_backend("auto", "gpu") == expected


def test_only_the_triton_backend_imports_pallas_triton():
    def names_in(node):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        return [prefix + alias.name for alias in node.names]

    importers = {
        path.relative_to(ROOT).with_suffix("").as_posix()
        for folder in ("pallas_kernels", "models", "runtime", "scheduler", "benchmarks", "examples")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any(name.startswith("jax") and "triton" in name for name in names_in(node))
    }
    assert importers and all("triton" in name.split("/") for name in importers)
