"""Flags from the command line and from flag files. No key is lost, and none is shown."""

import pytest
from absl import flags

from pagejax.runtime.cli import generate, serve
from pagejax.runtime.cli.arguments import parse
from pagejax.runtime.cli.engine_flags import engine_options

KEY = "s3cr3t"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Parses `arguments`, in which a list stands for a flag file of these lines."""
    monkeypatch.chdir(tmp_path)

    def read(*arguments, command=serve, encoding="utf-8", end="\n"):
        flag_values = flags.FlagValues()
        command.define_flags(flag_values)
        for lines in (each for each in arguments if isinstance(each, list)):
            (tmp_path / "flags").write_bytes(end.join(lines).encode(encoding))
        given = ["--flagfile=flags" if isinstance(each, list) else each for each in arguments]
        flag_values.model = engine_options(flag_values, parse(given, flag_values)).model
        return flag_values

    return read


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    "lines",
    [
        [f"--api_key={KEY}", "--port=1", "--noenable_prefix_caching", "m"],
        [f"--api-key {KEY}", "", "  --port\t1  ", "--no-enable-prefix-caching", "--model", "m"],
        [f'--api_key="{KEY}" # ours', "--port=1 # note", "--noenable_prefix_caching  # slow", "'m'"],
        [
            "# --api_key=old",
            "  // a note",
            f"--api_key = '{KEY}'",
            "-port=1",
            "m # the model",
            "\ufeff--enable_prefix_caching false",
        ],
        ["m \\", f"--api_key '{KEY}' \\", "--port 1 \\", "--no-enable-prefix-caching \\"],
    ],
)
def test_one_flag_file_as_people_write_it(read, lines, encoding, end):
    values = read(lines, encoding=encoding, end=end)
    assert (*values.api_key, values.port, values.enable_prefix_caching, values.model) == (KEY, 1, False, "m")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("a b", "a b"),
        ("a#b=", "a#b="),
        ('"a # b"', "a # b"),
        ("a'b\\c", "a'b\\c"),
        ("'$A'", "$A"),
        ("-a--b", "-a--b"),
    ],
)
def test_a_key_may_hold_anything(read, text, key):
    assert read("m", [f"--api_key={text}"]).api_key == [key]


def test_text_keeps_its_spaces_hashes_and_quotes(read):
    prompts = ["Issue # 12 is --odd", " it's", '"a" and "b"', "C:\\new \\"]
    lines = [
        *(f"--prompt={prompt}" for prompt in prompts),
        "--prompt",
        "a b",
        '--stop="',
        "--stop=' --seed '",
    ]
    values = read("/my models/run #2", lines, "--prompt", "--seed", command=generate)
    assert (values.prompt, values.stop) == ([*prompts, "a b", "--seed"], ['"', " --seed "])
    assert read(["--model=/my models--a--model/run #2"]).model == "/my models--a--model/run #2"


@pytest.mark.parametrize(
    "line",
    [
        f"--served_model_name=m --api_key={KEY}",
        f"--served_model_name=m\u00a0--api-key {KEY}",
        f"--served_model_name=m --api-keys {KEY}",
        f"--served_model_name=m -api_key={KEY}",
        f"--served_model_name=m--api_key={KEY}",
        f'--served_model_name="m" --api_key="{KEY}"',
        f"--served_model_name --api_key={KEY}",
        f"--served_model_name\n--api_key={KEY}",
        f"--port=1 --api_key={KEY}",
        f"--enable_prefix_caching --api_key={KEY}",
        f"--noenable_prefix_caching --api_key={KEY}",
        f"pagejax serve m --api_key={KEY}",
        f"--api_key={KEY} # ours",
        f'--api_key="{KEY}',
        f"--api_key {KEY} {KEY}2",
        f"--api_key:{KEY}",
        f"--api_key{KEY}",
        f"--apikey={KEY}",
        f"api-key: {KEY}",
        f'{{"api_key": "{KEY}"}}',
        f"export VLLM_API_KEY={KEY}",
        f"\u2014api_key={KEY}",
        f'"--api_key={KEY}"',
        "--api_key=${KEY}",
        f"--api_key\n#{KEY}",
        "--flagfile=missing",
        "--port=many",
    ],
)
def test_what_could_lose_a_key_is_refused_by_line_without_showing_it(read, line):
    with pytest.raises(flags.Error, match=r"^flags, line 2: ") as caught:
        read(["--dp=1", line], "m")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"--served_model_name=m --api_key={KEY}"], "holds another flag"),
        (["--served_model_name", f"--api_key={KEY}"], "has no value"),
        ([f"--api_key {KEY}"], "--api_key=value"),
        (["--api_key=a", KEY], "Unexpected argument"),
        (["--", f"--api_key={KEY}"], "Unexpected argument"),
        ([["--api_key=a", f"--api_key={KEY}"]], "line 2: a second --api_key"),
        (["--port=70000"], "65535"),
    ],
)
def test_nor_does_the_command_line_lose_or_show_one(read, arguments, message):
    with pytest.raises((flags.Error, ValueError), match=message) as caught:
        read("m", *arguments)
    assert KEY not in str(caught.value)


def test_files_nest_and_later_flags_win(read, tmp_path):
    (tmp_path / "inner").write_text("--api_key=a\n--port=1\n--seed=1\n--flagfile=./flags\n")
    values = read("--seed=9", ["m", "--flagfile inner # shared", "--port=2"], f"--api_key={KEY}")
    assert (*values.api_key, values.port, values.seed, values.flagfile) == (KEY, 2, 1, ["flags", "inner"])
    assert read("m", "--colour=red", "--undefok=colour", "--block-size", "8").page_size == 8
