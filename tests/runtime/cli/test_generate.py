"""`pagejax generate` in this process, on the shared engine."""

import json

import pytest
from absl import flags

from pagejax.runtime.cli import generate as command
from pagejax.runtime.cli.arguments import parse
from tests.support.engines import generate, greedy


@pytest.fixture
def run(llm, folder, tmp_path, monkeypatch):
    """Takes the arguments, and the records of the prompt file in.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "start_engine", lambda options: llm.engine)
    monkeypatch.setattr(llm.engine, "close", llm.engine.reset)

    def run(*arguments, records=()):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        flag_values = flags.FlagValues()
        command.define_flags(flag_values)
        command.run(flag_values, parse([str(folder), "--ignore_eos", *arguments], flag_values))

    return run


def test_a_chat_streams_what_the_library_gives(run, llm, capsys):
    expected = llm.chat([{"role": "user", "content": "Hi"}], greedy(8), use_tqdm=False)[0].outputs[0].text
    run("--prompt=Hi", "--chat", "--max_tokens=8")
    assert capsys.readouterr().out == expected + "\n"


def test_each_record_gets_a_line_and_the_lines_are_kept(run, llm, tmp_path, caplog):
    records = [{"id": "x", "prompt": "Hello"}, {"prompt_token_ids": [1, 2], "max_tokens": 3.0}]
    arguments = ("--prompt_file=other", "--prompt_file=in.jsonl", "--output=out", "--max_tokens=6")
    run(*arguments, records=records)
    assert "only the last is read: in.jsonl" in caplog.text
    with pytest.raises(ValueError, match="--overwrite"):
        run(*arguments, records=records[:1])
    second, first = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (first["index"], first["id"], second["index"]) == (0, "x", 1)
    assert [line["outputs"][0]["token_ids"] for line in (first, second)] == [
        output.outputs[0].token_ids for output in generate(llm, ["Hello", [1, 2]], [greedy(6), greedy(3)])
    ]


def test_a_signal_keeps_the_results_so_far(run, tmp_path, monkeypatch):
    output = tmp_path / "out"
    monkeypatch.setattr(command.signals, "defer", lambda grace: lambda: output.stat().st_size)
    records = [{"prompt": "a", "max_tokens": 1}, {"prompt": "a", "max_tokens": 100}]
    run("--prompt_file=in.jsonl", "--output=out", records=records)
    assert json.loads(output.read_text())["index"] == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": "12"}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"logit_bias": {"word": 1}}, "logit_bias .*'word'"),
        ({"lora_path": "folder"}, "needs --enable_lora"),
        ({"lora_path": 1}, "lora_path"),
        ({"priority": "high"}, "priority"),
        ({"prompt": ["a"]}, "prompt"),
        ({"prompt": None, "messages": "Hi"}, "messages"),
    ],
)
def test_a_bad_field_is_named_with_its_line_before_anything_is_written(run, tmp_path, fields, message):
    with pytest.raises(ValueError, match=f"in.jsonl, line 2: .*{message}"):
        run("--prompt_file=in.jsonl", "--output=out", records=["a", {"prompt": "a"} | fields])
    assert not (tmp_path / "out").exists()
