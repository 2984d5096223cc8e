"""Prompt files as people save them."""

import json
import os

import pytest

from pagejax.runtime.cli.prompt_file import read_prompt_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "{café}\r\n\r\n \r\nb\u2028c"),
        ("a.jsonl", '"{café}"\r\n\r\n{"prompt": "b\u2028c", "seed": null}\r\n'),
        ("a.txt", "{café}\r\ufeffb\u2028c"),
        ("a.json", '[\r\n  "{café}",\r\n  {"prompt": "b\u2028c"}\r\n]'),
        ("a", '["{café}", "b\u2028c"]'),
        ("a", '{\n  "prompt": "{café}"\n}\n{\n  "prompt": "b\u2028c"\n}\n'),
        ("a", '{"prompt": "{café}"}\n\ufeff{"prompt": "b\u2028c"}'),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    records = read_prompt_file(str(tmp_path / name))
    assert [record.fields for record in records] == [{"prompt": "{café}"}, {"prompt": "b\u2028c"}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "not JSON"),
        (b'{"prompt": "b"\n{"prompt": "c"}', "not JSON"),
        (b'{"prompt": "b", "prompt": "c"}', "'prompt' has two values"),
        (b'{"messages": [{"role": "user", "content": "b", "content": "c"}]}', "'content' has two values"),
        (b"[" * 100_000, "recursion"),
        (b"[1]", "one object"),
        (b'{"text": "a"}', "exactly one of"),
        (b'"\xe9"', "not UTF-8"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_by_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        read_prompt_file(str(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.CSV", "question\nHello\n", "not read from CSV"),
        ("a.yaml", "- Hello\n", "not read from YAML"),
        ("a", 'id;"Prompt"\n1;Hello\n', "line 1: .*header of a CSV"),
        ("a", 'My prompts\n{"id": 1, "prompt": "Hello"}\n', "line 2: this is JSON"),
        ("a", "id,question\n1,Hello\n", "line 1: .*header of a CSV"),
        ("a", "Text\nHello\n", "line 1: .*header of a CSV"),
        ("a", "topic,body\nJAX,Hello\n", "line 1: .*header of a CSV"),
        ("a", "sep=;\nid;prompt\n1;Hello\n", "line 2: .*header of a CSV"),
        ("a", '```json\n[{"prompt": "Hello"}]\n```\n', "line 2: this is JSON"),
        ("a", '// exported\n["Hello", "Bye"]\n', "line 2: this is JSON"),
        ("a", 'My prompts\n[\n  "Hello"\n]\n', "line 2: this is JSON"),
        ("a", 'My prompts\n{\n  "prompt": "Hello"\n}\n', "line 3: this is JSON"),
        ("a", '["Hello", "Good', "line 1: not JSON"),
        ("a", "[1, 2, 3]\n", "item 1: expected one object"),
        ("a", "[1, 2]\n[3]\n", "line 1: expected one object"),
        ("a.json", json.dumps({"prompts": ["Hello"]}, indent=1), "exactly one of .*found prompts"),
        ("a", "[]", "holds no prompts"),
        ("a", " \n", "holds no prompts"),
    ],
)
def test_no_header_or_markup_becomes_a_prompt(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_prompt_file(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("a", "[INST] Hello [/INST]"),
        ("a", "[1] Hello"),
        ("a", '"Hello," I said'),
        ("a.txt", "prompt"),
        ("a", "Hello, world"),
        ("a", "Answer this short one, question"),
        ("a", 'Fix this: {"prompt": 1'),
    ],
)
def test_text_that_only_resembles_markup_stays_text(tmp_path, name, first):
    (tmp_path / name).write_text(f"{first}\n# b\n")
    assert [record.fields["prompt"] for record in read_prompt_file(str(tmp_path / name))] == [first, "# b"]


def test_an_array_on_standard_input_gives_its_prompts():
    (reader, writer), own = os.pipe(), os.dup(0)
    os.write(writer, b'["Hello", "Bye"]\n')
    os.close(writer)
    os.dup2(reader, 0)
    try:
        records = read_prompt_file("-")
    finally:
        os.dup2(own, 0)
        os.close(own)
        os.close(reader)
    assert [record.fields["prompt"] for record in records] == ["Hello", "Bye"]
    assert records[1].where == "standard input, item 2"


def test_whole_numbers_as_pandas_writes_them(tmp_path):
    (tmp_path / "a").write_text('{"id": 1.0, "prompt_token_ids": [1.0], "max_tokens": 12.0, "top_p": 0.5}')
    fields = read_prompt_file(str(tmp_path / "a"))[0].fields
    assert json.dumps(fields) == '{"id": 1.0, "prompt_token_ids": [1], "max_tokens": 12, "top_p": 0.5}'
