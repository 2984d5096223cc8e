"""`pagejax generate`, `convert` and `doctor` as real processes."""

import json
import shutil

import pytest

from tests.support.engines import generate, greedy, run_binary

SIZES = ("--block-size=4", "--max-num-seqs", "1", "--max_num_batched_tokens=16", "--num_pages=16")


@pytest.fixture
def pagejax(compilation_cache):
    return lambda *arguments: run_binary(*arguments, cache=compilation_cache)


@pytest.mark.slow
def test_a_converted_model_streams_the_same_text_and_a_second_start_compiles_nothing(
    pagejax, folder, llm, tmp_path
):
    assert pagejax("convert", folder, f"--output={tmp_path / 'orbax'}").returncode == 0
    expected = llm.chat([{"role": "user", "content": "Hi"}], greedy(8), use_tqdm=False)[0].outputs[0].text
    programs, cache = [], tmp_path / "compiled"  # of its own, since other workers add to the shared one
    for model in (folder, tmp_path / "orbax"):
        arguments = "--prompt=Hi", "--chat", "--max_tokens=8", "--ignore-eos", *SIZES
        result = run_binary("generate", model, *arguments, cache=cache)
        assert result.stdout == expected.replace("\r", "\n") + "\n"
        assert "tokens/s" in result.stderr
        programs.append({path.name for path in cache.iterdir()})
    assert programs[0] and programs[0] == programs[1]


@pytest.mark.slow
def test_a_prompt_file_gives_jsonl_on_two_ranks(pagejax, folder, llm, tmp_path):
    lines = [
        {"id": "x", "prompt": "Hello", "dp_rank": 1},
        {"prompt_token_ids": [1, 2], "max_tokens": 3, "logprobs": 1},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "flags").write_text(f"--model={folder}\n--data-parallel-size=2\n--no-enable-prefix-caching\n")
    arguments = [
        f"--flagfile={tmp_path / 'flags'}",
        f"--prompt_file={tmp_path / 'in.jsonl'}",
        "--max_tokens=6",
    ]
    arguments += [f"--output={tmp_path / 'out.jsonl'}", *SIZES]
    assert pagejax("generate", *arguments).returncode == 0
    written = (tmp_path / "out.jsonl").read_text()
    second, first = map(json.loads, written.splitlines())  # in the order in which they end
    expected = generate(llm, ["Hello", [1, 2]], [greedy(6), greedy(3)])
    assert (first["index"], first["id"], first["outputs"][0]["text"]) == (0, "x", expected[0].outputs[0].text)
    assert [int(next(iter(entry))) for entry in second["outputs"][0]["logprobs"]] == expected[1].outputs[
        0
    ].token_ids

    assert "--overwrite" in pagejax("generate", *arguments).stderr
    assert (tmp_path / "out.jsonl").read_text() == written


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dance"], "Unknown command 'dance'"),
        (["generate", "--prompt=a"], "model is required"),
        (["generate", "m"], "Give --prompt or --prompt_file"),
        (["generate", "m", "--prompt=a", "--colour=red"], "colour"),
        (["generate", "m", "--prompt=a", "--temperature=nan"], "temperature must be a finite number"),
        (["generate", "m", "--prompt_file=./missing.txt"], "missing.txt"),
        pytest.param(["generate", "./missing", "--prompt=a"], "missing", marks=pytest.mark.slow),
        (["generate", "m", "--prompt=a", "--top_k=3"], "--temperature"),
        (["generate", "m", "--prompt_file", "--a-b"], "'--a-b'"),
        (["convert", "m"], "--output"),
    ],
)
def test_bad_input_gets_no_traceback(pagejax, arguments, message):
    result = pagejax(*arguments)
    assert result.returncode != 0
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_truncated_weights_are_named(pagejax, folder, tmp_path):
    weights = shutil.copytree(folder, tmp_path / "broken") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    result = pagejax("generate", weights.parent, "--prompt=a")
    assert result.returncode == 1
    assert "model.safetensors" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_doctor_checks_every_backend(pagejax):
    result = pagejax("doctor")
    assert result.returncode == 0
    for line in (
        "xla (default), run on cpu: ok",
        "tpu, interpreted on cpu: ok",
        "triton, interpreted on cpu: ok",
    ):
        assert line in result.stdout


@pytest.mark.slow
def test_without_a_compiler_it_warns_once_and_gives_the_same_text(folder, llm, compilation_cache):
    arguments = (
        "generate",
        folder,
        "--prompt=Hi",
        "--temperature=0",
        "--max_tokens=8",
        "--ignore_eos",
        *SIZES,
    )
    variables = {"CXX": "no-such-compiler", "PAGEJAX_CPU_KERNELS": "auto"}
    result = run_binary(*arguments, "--output=-", cache=compilation_cache, **variables)
    assert result.returncode == 0 and result.stderr.count("no-such-compiler") == 1
    expected = generate(llm, "Hi", greedy(8))[0].outputs[0]
    assert json.loads(result.stdout)["outputs"][0]["token_ids"] == expected.token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"), [("on", "Install g++ or clang++"), ("1", "must be auto, on or off, got '1'")]
)
def test_kernels_that_cannot_be_had_as_asked_are_an_error(folder, compilation_cache, setting, message):
    variables = {"CXX": "false", "PAGEJAX_CPU_KERNELS": setting}
    result = run_binary("generate", folder, "--prompt=Hi", cache=compilation_cache, **variables)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
