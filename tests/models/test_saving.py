"""A save may be killed at any moment, or run out of space, and nothing is lost or left behind."""

import itertools
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from absl import flags

from pagejax.models import load_model, open_model, save_checkpoint
from pagejax.models.loading import staging
from pagejax.runtime.cli import convert
from tests.support.tiny import write_tiny_checkpoint

ENV = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A source, its params, and their checkpoint."""
    source = open_model(write_tiny_checkpoint(tmp_path_factory.mktemp("source"), num_hidden_layers=1))
    params, saved = load_model(source).params, tmp_path_factory.mktemp("saved")
    save_checkpoint(source, params, saved)
    return source, params, saved


def names(folder):
    return sorted(os.listdir(folder))


# Forks once for each line of staging.py that an overwrite runs, and kills the child there.
KILL_AT_EACH_LINE = """
import itertools, os, pathlib, runpy, signal, sys, types
staging = types.SimpleNamespace(**runpy.run_path(sys.argv[1]))
for moment in itertools.count():
    target = pathlib.Path(sys.argv[2], str(moment), "model")
    target.mkdir(parents=True)
    (target / "old").touch()
    if os.fork() == 0:
        lines = itertools.count()
        def trace(frame, event, _):
            if frame.f_code.co_filename == sys.argv[1]:
                if next(lines) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
        sys.settrace(trace)
        work = staging.work_folder(target, b"abcd")
        with staging.claimed(work, target):
            (work / "new" / "new").touch()
            staging.commit(work, target)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def test_an_overwrite_that_is_killed_at_any_line_leaves_the_old_or_the_new(tmp_path):
    subprocess.run([sys.executable, "-c", KILL_AT_EACH_LINE, staging.__file__, tmp_path], check=True)
    parents = sorted(tmp_path.iterdir(), key=lambda path: int(path.name))
    assert any(not (parent / "model").exists() for parent in parents)
    for parent in parents:
        staging.clear_abandoned(parent)
        assert names(parent) == ["model"]
    contents = (names(parent / "model") for parent in parents)
    assert [content for content, _ in itertools.groupby(contents)] == [["old"], ["new"]]


def test_opening_puts_back_what_a_killed_overwrite_moved_aside(original, tmp_path):
    _, params, saved = original
    work = staging.work_folder(tmp_path / "model", b"abcd")
    shutil.copytree(saved, work / "old")
    (work / "new").mkdir()
    jax.tree.map(np.testing.assert_array_equal, load_model(tmp_path / "model").params, params)
    assert names(tmp_path) == ["model"]


def test_a_save_clears_only_what_dead_saves_left(original, tmp_path):
    source, params, _ = original
    live, dead, elsewhere, long_dead = (staging.work_folder(tmp_path / name, b"abcd") for name in "abcd")
    for work in (dead, elsewhere, long_dead, tmp_path / ".a.partial-notes"):
        (work / "params").mkdir(parents=True)
    for work in (elsewhere, long_dead):
        (work / "lock").write_text("another machine")
    os.utime(long_dead / "lock", (0, 0))
    with staging.claimed(live, tmp_path / "a"):
        save_checkpoint(source, params, tmp_path / "a")
        assert names(tmp_path) == [live.name, ".a.partial-notes", elsewhere.name, "a"]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [20_000, 1000])
def test_a_full_disk_gives_one_line(limit, original, tmp_path):
    """A limit on the size of files fails a write in the same way."""
    target = shutil.copytree(original[2], tmp_path / "model")
    script = f"""if True:
        import resource
        from pagejax.runtime.cli.main import main
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        main()
    """
    arguments = ["convert", original[0].folder, f"--output={target}", "--overwrite"]
    env = {**ENV, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=env, capture_output=True, text=True
    )
    assert result.stderr == f"pagejax: Cannot write the checkpoint {target}: File too large.\n"
    assert (result.returncode, names(tmp_path)) == (1, ["model"])
    open_model(target)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["saved", "--output=saved/", "--overwrite"], "would overwrite the input"),
        (["saved/params", "--output=link", "--overwrite"], "would overwrite the input"),
        (["./absent", "--hf_config_path=link", "--output=saved", "--overwrite"], "would overwrite the input"),
        (["./absent", "--output=saved"], "already holds"),
        (["./absent", "--output=saved/config.json"], "is no pagejax checkpoint"),
        (["./absent", "--output=saved/config.json/below"], "Cannot write.*Not a directory"),
        (["./absent", "--output=gs://bucket/model"], "local or mounted"),
    ],
)
def test_convert_checks_its_output_before_it_opens_the_model(
    arguments, message, original, tmp_path, monkeypatch
):
    (tmp_path / "link").symlink_to(shutil.copytree(original[2], tmp_path / "saved"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command chooses JAX's platform
    values = flags.FlagValues()
    convert.define_flags(values)
    with pytest.raises(ValueError, match=message):
        convert.run(values, values(["pagejax", *arguments])[1:])


@pytest.mark.slow
def test_damage_that_only_orbax_finds_prints_no_traceback(original, tmp_path):
    """A step folder has no manifest. Its abandoned reads fail later, when they are collected."""
    step = shutil.copytree(original[2], tmp_path / "step", ignore=shutil.ignore_patterns("pagejax.json"))
    script = """if True:
        import gc, pathlib, sys
        from pagejax.models import load_model
        for path in sorted(pathlib.Path(sys.argv[1]).rglob("d/*")) * 3:
            content = path.read_bytes()
            path.write_bytes(b"")
            try:
                load_model(sys.argv[1])
            except ValueError as error:
                print(error)
            gc.collect()
            path.write_bytes(content)
    """
    result = subprocess.run([sys.executable, "-c", script, step], env=ENV, capture_output=True, text=True)
    assert "incomplete or damaged" in result.stdout
    assert (result.returncode, result.stderr) == (0, "")
