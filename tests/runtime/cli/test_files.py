"""No output takes an input's place, and one that cannot be written is found before the work."""

import os
import subprocess
import sys

import pytest
from absl import flags

from pagejax.runtime.cli import generate, serve
from pagejax.runtime.cli.arguments import parse
from pagejax.runtime.cli.bench import command as bench
from pagejax.runtime.cli.files import check_outputs
from pagejax.runtime.cli.simulate import command as simulate
from pagejax.runtime.engine.trace import TraceWriter
from tests.support.engines import binary

PROMPTS = ("model", "--prompt_file=p.txt", "--overwrite")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The model is none, so a command that got as far as loading it would complain of that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in (
        "p.txt",
        "w.csv",
        "blob",
        "model/config.json",
        "model/params/d/0",
        "hub/models--a--b/blobs/0",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Hello\n")
    (tmp_path / "flags").write_text("--flagfile=inner\n")
    (tmp_path / "inner").write_text("--seed=1\n")
    for link, target in {
        "soft": "p.txt",
        "dangling": "new",
        "model/weights": "../blob",
        "loop": "loop",
    }.items():
        os.symlink(target, link)
    os.link("p.txt", "hard")
    os.mkfifo("pipe")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if os.path.isfile(path)}

    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (generate, [*PROMPTS, "--trace_file=p.txt"], "--trace_file .* overwrite the prompt file p.txt"),
        (generate, [*PROMPTS, "--output=model/../p.txt"], "--output .* overwrite the prompt file"),
        (generate, [*PROMPTS, "--output=soft"], "overwrite the prompt file"),
        (generate, [*PROMPTS, "--output=hard"], "overwrite the prompt file"),
        (generate, [*PROMPTS, "--output=new", "--trace_file=dangling"], "overwrite --output new"),
        (generate, [*PROMPTS, "--output=model/config.json"], "overwrite the model's file"),
        (generate, [*PROMPTS, "--trace_file=model/params/d/0"], "overwrite the model's file"),
        (generate, [*PROMPTS, "--trace_file=blob"], "overwrite the model's file model/weights"),
        (generate, [*PROMPTS, "--tokenizer=a/b", "--output=hub/models--a--b/blobs/0"], "tokenizer's file"),
        (generate, [*PROMPTS, "--flagfile=flags", "--output=inner"], "overwrite the flag file inner"),
        (generate, [*PROMPTS, "--output=model"], "Cannot write --output model: Is a directory"),
        (generate, [*PROMPTS, "--output=new/"], "Cannot write --output"),
        (generate, [*PROMPTS, "--output=loop"], "Cannot write --output"),
        (generate, [*PROMPTS, "--output=" + "x" * 300], "Cannot write --output .*too long"),
        (generate, [*PROMPTS, "--trace_file=no/t.json"], "Cannot write --trace_file .*no folder"),
        (generate, [*PROMPTS, "--trace_file=pipe"], "Cannot write --trace_file pipe: it is a pipe"),
        (serve, ["model", "--flagfile=flags", "--trace_file=flags"], "overwrite the flag file"),
        (serve, ["model", "--trace_file=model/config.json"], "overwrite the model's file"),
        (
            bench,
            ["--base_url=http://127.0.0.1:0", "--flagfile=flags", "--output_json=flags"],
            "the flag file",
        ),
        (simulate, ["hard", "--trace_file=p.txt"], "overwrite the workload"),
        (simulate, ["--timeline=t.png", "--trace_file=./t.png"], "overwrite --timeline"),
    ],
)
def test_a_harmful_output_is_refused_at_once(command, arguments, message):
    flag_values = flags.FlagValues()
    command.define_flags(flag_values)
    with pytest.raises(ValueError, match=message):
        command.run(flag_values, parse(arguments, flag_values))


def test_redirected_streams_count_as_their_files(tmp_path_factory):
    with open("p.txt") as prompts:
        options = binary("generate", "model", "--prompt_file=-", "--trace_file=p.txt", cache="")
        assert (
            "overwrite the prompt file"
            in subprocess.run(**options, stdin=prompts, capture_output=True).stderr
        )
    with open("w.csv", "a") as results:
        options = binary("generate", "model", "--prompt=a", "--trace_file=w.csv", cache="")
        assert "the results" in subprocess.run(**options, stdout=results, stderr=subprocess.PIPE).stderr
        options = binary("simulate", "--trace_file=w.csv", cache="")
        assert "the report" in subprocess.run(**options, stdout=results, stderr=subprocess.PIPE).stderr


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"], ["simulate", "--num_prompts=2"]])
def test_a_reader_that_has_left_is_no_error(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        options = binary(*arguments, cache="", PYTHONUNBUFFERED="")
        result = subprocess.run(**options, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, "")


def test_a_closed_standard_input_is_empty():
    options = binary("simulate", "-", cache="")
    options["args"] = ["sh", "-c", 'exec "$@" <&-', "sh", *options["args"]]
    assert (
        "standard input has no requests" in subprocess.run(**options, capture_output=True, timeout=60).stderr
    )


def test_a_character_that_the_locale_lacks_is_escaped():
    options = binary("simulate", "-", cache="", PYTHONIOENCODING="ascii")
    workload = "input_len,output_len,café\n1,1,a\n"
    assert (
        r"caf\xe9" in subprocess.run(**options, input=workload, encoding="utf-8", capture_output=True).stdout
    )


def test_devices_and_an_earlier_trace_beside_the_model_may_be_written():
    TraceWriter("model/trace.json").close()
    outputs = {"--a": "model/trace.json", "--b": "model/new.json", "--c": os.devnull, "--d": os.devnull}
    check_outputs(flags.FlagValues(), outputs, {"the model's file": "model"})
    os.unlink("model/trace.json")


def test_a_full_disk_leaves_no_half_line(tmp_path_factory):
    script = """
import resource, sys
from pagejax.runtime.cli.files import append
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
with open(sys.argv[1], "wb", buffering=0) as file:
    append(file, b"first\\n")
    append(file, b"second\\n")
"""
    path = tmp_path_factory.mktemp("full") / "out"
    command = [sys.executable, "-B", "-c", script, path]
    result = subprocess.run(command, env=binary(cache="")["env"], capture_output=True, text=True)
    assert f"File too large: '{path}'" in result.stderr and path.read_text() == "first\n"
