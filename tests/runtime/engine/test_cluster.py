"""Two real processes on loopback, joined by jax.distributed over Gloo."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from benchmarks.server_process import wait_for
from pagejax import SamplingParams, StructuredOutputsParams
from pagejax.models import save_lora
from pagejax.pallas_kernels.cpu import build
from pagejax.runtime.device.processes import LOST_PROCESS_SECONDS
from tests.support.adapters import with_random_lora
from tests.support.engines import binary, dense_logits, generate, greedy, prompt, tokens_of
from tests.support.tiny import write_tiny_checkpoint

SIZES = ("--page_size=4", "--max_num_seqs=1", "--max_num_batched_tokens=16", "--num_pages=128")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def start_pair(compilation_cache, tmp_path):
    """Starts a command twice. Returns the processes, and a function that gives one's output so far."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, second=(), **second_variables):
            cluster = (f"--coordinator_address={free_address()}", "--num_processes=2")
            processes = []
            for index, (own, variables) in enumerate([((), {}), (second, second_variables)]):
                command = binary(
                    *arguments,
                    *SIZES,
                    *cluster,
                    f"--process_id={index}",
                    *own,
                    cache=compilation_cache,
                    **variables,
                )
                log = stack.enter_context((tmp_path / f"{index}.log").open("w"))
                processes.append(stack.enter_context(subprocess.Popen(**command, stdout=log, stderr=log)))
                stack.callback(processes[-1].kill)
            return processes, lambda index: (tmp_path / f"{index}.log").read_text()

        yield start


def serve(start_pair, folder):
    processes, log = start_pair("serve", folder, "--port=0", "--data_parallel_size=2")
    ready = wait_for(
        lambda: processes[0].poll() is not None or re.search(r"Serving .* (http\S+\d)", log(0)), 600, 0.2
    )
    assert ready is not True, log(0)
    return processes, log, re.search(r"http://[\d.:]+\d", ready[1])[0]


def complete(url, body, path="/v1/completions"):
    request = urllib.request.Request(
        url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)


def test_two_hosts_give_the_answers_of_one(start_pair, folder, llm, dense, tmp_path):
    own = [
        {},
        {"temperature": 0.9, "top_p": 0.9, "seed": 1},
        {"frequency_penalty": 1.0, "logit_bias": {5: 2.5}},
    ]
    own += [{"prompt_logprobs": 1, "logprobs": 1}]
    lines = [
        {"prompt_token_ids": prompt(index, 20), "ignore_eos": True} | each for index, each in enumerate(own)
    ]
    lines.append({"prompt": "a", "structured_outputs": {"regex": "[a-z]{5}"}})
    save_lora(adapted := with_random_lora(dense, target_modules=["v_proj", "down_proj"]), tmp_path / "lora")
    lines += [lines[0] | {"lora_path": str(tmp_path / "lora"), "dp_rank": 1, "dp_relax": False}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = (f"--prompt_file={tmp_path / 'in.jsonl'}", f"--output={tmp_path / 'out.jsonl'}")
    lora = ("--enable_lora", "--lora_target_modules=v_proj,down_proj")
    processes, log = start_pair("generate", folder, "--dp=2", "--tp=2", "--max_tokens=9", *lora, *files)
    assert [process.wait(600) for process in processes] == [0, 0], log(0) + log(1)

    *results, last = sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda r: r["index"]
    )
    new = last["outputs"][0]["token_ids"]
    assert new == dense_logits(adapted, prompt(0, 20) + new)[19:-1].argmax(-1).tolist()
    assert new != results[0]["outputs"][0]["token_ids"]
    params = [greedy(9, **each) for each in own]
    params.append(SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(regex="[a-z]{5}")))
    expected = generate(llm, [result["prompt_token_ids"] for result in results], params)
    assert [result["outputs"][0]["token_ids"] for result in results] == tokens_of(expected)
    assert len(results[3]["prompt_logprobs"]) == 20


@pytest.mark.slow
def test_an_idle_cluster_lives_and_sigterm_ends_it_cleanly(start_pair, folder, llm):
    processes, log, url = serve(start_pair, folder)
    with pytest.raises(subprocess.TimeoutExpired):
        processes[1].wait(5)  # several keep-alive messages
    body = {"prompt": "Hello", "max_tokens": 5, "temperature": 0, "dp_rank": 1, "dp_relax": False}
    answer = json.load(complete(url, body))
    assert answer["choices"][0]["text"] == generate(llm, "Hello", greedy(5))[0].outputs[0].text
    answer = json.load(complete(url, {"input": "Hello", "dp_rank": 1, "dp_relax": False}, "/v1/embeddings"))
    expected = llm.embed("Hello", use_tqdm=False)[0].outputs.embedding
    assert answer["data"][0]["embedding"] == pytest.approx(expected, abs=1e-5)
    processes[0].send_signal(signal.SIGTERM)
    assert [process.wait(60) for process in processes] == [0, 0], log(0) + log(1)


@pytest.mark.slow
def test_sigterm_ends_a_batch_on_all_hosts_and_keeps_what_has_ended(start_pair, folder, tmp_path):
    lines = [{"prompt": "a", "max_tokens": 1}] + [{"prompt": "a", "max_tokens": 500, "n": 100}] * 10
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    output = tmp_path / "out.jsonl"
    files = (f"--prompt_file={tmp_path / 'in.jsonl'}", f"--output={output}")
    processes, log = start_pair("generate", folder, "--dp=2", "--ignore_eos", *files)
    wait_for(lambda: output.exists() and output.read_text(), 300, 0.2)
    processes[0].send_signal(signal.SIGTERM)
    assert [process.wait(60) for process in processes] == [143, 0], log(0) + log(1)
    assert json.loads(output.read_text())["index"] == 0


@pytest.mark.slow
def test_a_lost_follower_fails_open_requests_and_ends_the_leader(start_pair, folder):
    (leader, follower), _, url = serve(start_pair, folder)
    body = {"prompt": "a", "max_tokens": 500, "n": 16, "ignore_eos": True, "stream": True}
    with complete(url, body) as lines:
        next(lines)
        follower.kill()
        assert any(b'"error"' in line for line in lines)
    assert leader.wait(LOST_PROCESS_SECONDS + 10) != 0


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["seed", "weights", "CPU kernels"])
def test_hosts_that_disagree_refuse_to_start(start_pair, folder, tmp_path, difference):
    if difference == "CPU kernels" and not build.is_enabled():
        pytest.skip("needs a C++ compiler")
    other = {
        "seed": {"second": ["--seed=1"]},
        "weights": {"second": [f"--model={write_tiny_checkpoint(tmp_path / 'other', seed=1)}"]},
        "CPU kernels": {"PAGEJAX_CPU_KERNELS": "off"},
    }[difference]
    processes, log = start_pair("generate", f"--model={folder}", "--prompt=a", "--dp=2", **other)
    assert [process.wait(300) for process in processes] == [1, 1]
    for index in range(2):
        assert re.search(f"hosts disagree on .*{difference}", log(index)), log(index)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1])
def test_a_process_that_cannot_start_ends_the_other(start_pair, folder, tmp_path, failing):
    missing = tmp_path / "missing"
    own = [["--prompt_file", missing], ["--prompt=a"]][failing]
    second = [[], [f"--model={missing}"]][failing]
    processes, log = start_pair("generate", f"--model={folder}", "--dp=2", *own, second=second)
    wait_for(lambda: str(missing) in log(failing), 300, 0.1)
    assert [process.wait(15) for process in processes] == [1, 1], log(0) + log(1)
    assert re.search(f"Process {failing} failed: .*{missing}", log(1 - failing)), log(1 - failing)


@pytest.mark.slow
def test_an_exception_in_one_process_of_a_program_ends_the_other(folder, compilation_cache):
    script = """
import sys
from pagejax import LLM
cluster = {"coordinator_address": sys.argv[1], "num_processes": 2, "process_id": int(sys.argv[2])}
llm = LLM(sys.argv[3], data_parallel_size=2, max_num_seqs=1, num_pages=8, skip_tokenizer_init=True, **cluster)
assert cluster["process_id"] == 0, "its data is missing"
llm.generate([[1, 2]])
"""
    address, environment = free_address(), binary(cache=compilation_cache)["env"]
    commands = [[sys.executable, "-c", script, address, str(index), folder] for index in range(2)]
    processes = [
        subprocess.Popen(each, env=environment, stderr=subprocess.PIPE, text=True) for each in commands
    ]
    try:
        assert any("its data is missing" in line for line in processes[1].stderr)
        assert "Process 1 failed: AssertionError: its data" in processes[0].communicate(timeout=15)[1]
        assert [process.wait(15) for process in processes] == [1, 1]
    finally:
        for process in processes:
            process.kill()
            process.stderr.close()


@pytest.mark.slow
def test_every_process_of_a_jax_program_may_call_generate(folder, llm, compilation_cache):
    script = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
from pagejax import LLM, SamplingParams
llm = LLM(sys.argv[3], data_parallel_size=2, max_num_seqs=1, num_pages=8, skip_tokenizer_init=True)
params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
print("tokens", [output.outputs[0].token_ids for output in llm.generate([[1, 2], [3]], params)])
alone = LLM(sys.argv[3], max_num_seqs=1, num_pages=8, skip_tokenizer_init=True)
print("own", alone.params["norm"]["weight"].devices() == set(jax.local_devices()))
try:
    llm.generate([jax.process_index()], params)
except ValueError as error:
    print(error)
"""
    address, environment = free_address(), binary(cache=compilation_cache)["env"]
    commands = [[sys.executable, "-c", script, address, str(index), folder] for index in range(2)]
    processes = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        for process in processes:
            printed = process.communicate(timeout=300)[0]
            assert f"tokens {tokens_of(generate(llm, [[1, 2], [3]], greedy(4)))}" in printed
            assert "hosts disagree on the prompts" in printed and "own True" in printed
    finally:
        for process in processes:
            process.kill()
