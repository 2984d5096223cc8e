"""Imports go one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
import os
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"

# Each room, and those that it may import beside itself and what they may.
ROOMS = {
    "errors": [],
    "scheduler": ["errors"],
    "scheduler.simulation": ["scheduler"],
    "pallas_kernels": [],
    "models": ["pallas_kernels"],
    "runtime.values": ["scheduler"],
    "runtime.text": ["runtime.values"],
    "runtime.device": ["runtime.values", "models"],
    "runtime.engine": ["runtime.text", "runtime.device"],
    "runtime.llm": ["runtime.engine"],
    "runtime.tunix": ["runtime.llm"],
    "runtime.async_llm": ["runtime.llm"],
    "runtime.server": ["runtime.async_llm"],
    "runtime.cli": ["runtime.server", "scheduler.simulation"],
}
BANNED = {
    "scheduler": {"jax", "numpy"},
    "runtime.values": {"jax", "flax", "tokenizers", "transformers"},
    "runtime.text": {"jax", "flax"},
    "runtime.device": {"tokenizers", "transformers", "llguidance"},
}


def read_imports(root):
    """The modules that each module under `root` imports."""
    files = [Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names]
    trees = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text()
        )
        for path in files
        if path.suffix == ".py"
    }

    def imported(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            return [name if name in trees else node.module for name in names]
        return []

    return {
        module: {name for node in ast.walk(tree) for name in imported(node)} for module, tree in trees.items()
    }


def room_of(module):
    return max((room for room in ROOMS if f"{module}.".startswith(f"pagejax.{room}.")), key=len, default=None)


def allowed(room):
    return {room}.union(*map(allowed, ROOMS[room]))


def against_the_order(graph):
    return [
        (module, name)
        for module, names in graph.items()
        if (room := room_of(module))
        for name in sorted(names)
        if room_of(name) not in (None, *allowed(room)) or name.partition(".")[0] in BANNED.get(room, ())
    ]


def circle(graph):
    # The facade names its modules for type checkers only, and loads them on first use.
    try:
        graphlib.TopologicalSorter(graph | {"pagejax": set()}).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


@pytest.fixture(scope="module")
def graph():
    return read_imports(SOURCE)


def test_every_module_has_a_room(graph):
    outside = {module for module in graph if room_of(module) is None}
    assert outside == {"pagejax", "pagejax.__main__", "pagejax._moved", "pagejax.runtime"}


def test_imports_follow_the_order(graph):
    assert against_the_order(graph) == []


def test_there_is_no_circle(graph):
    assert circle(graph) is None


def test_the_checks_can_fail(tmp_path):
    planted = {
        "text/a.py": "def late():\n    from pagejax.runtime.device import b",
        "device/b.py": "if TYPE_CHECKING:\n    from pagejax.runtime.text.a import late",
        "values/c.py": "import jax.numpy",
    }
    for name, text in planted.items():
        (path := tmp_path / "pagejax/runtime" / name).parent.mkdir(parents=True)
        path.write_text(text)
    graph = read_imports(tmp_path)
    assert len(against_the_order(graph)) == 3
    assert circle(graph) == {"pagejax.runtime.text.a", "pagejax.runtime.device.b"}
