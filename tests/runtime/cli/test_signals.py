"""A signal ends each command cleanly at any moment.

A moment is a line of the process's log of imports and compiles, so a seed picks the same one on any machine.
"""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from benchmarks.server_process import wait_for
from pagejax.models import load_model, open_model, save_checkpoint
from pagejax.runtime.cli.engine_flags import configure_jax
from tests.support.engines import binary

SIZES = ("--page_size=4", "--max_num_seqs=1", "--max_num_batched_tokens=16", "--num_pages=128")
SHORT, ENDLESS = {"prompt": "a", "max_tokens": 1}, {"prompt": "a", "max_tokens": 500, "n": 100}
# For each phase, the line that opens it and how many more it has at least.
PHASES = {
    "starting": (r"\| +absl\n", 20),
    "importing": (r"\| +numpy\n", 700),
    "listening": ("Listening on", 500),
    "compiling": (r"Finished jaxpr to MLIR module conversion jit\(step", 1),
    "serving": ("Serving .* on http", 1),
}
slow = pytest.mark.slow


def moments(quick, **counts):
    """`counts[phase]` seeds in each phase, of which the first of the phases in `quick` is not slow."""
    return [
        pytest.param(phase, seed, marks=() if phase in quick and not seed else slow)
        for phase, count in counts.items()
        for seed in range(count)
    ]


@pytest.fixture
def start(compilation_cache, tmp_path_factory):
    """Starts the binary. The process gets `log`, a function that gives its standard error so far."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, stdout=subprocess.DEVNULL, cache=compilation_cache, verbose=True):
            variables = {"PYTHONPROFILEIMPORTTIME": "1", "JAX_LOG_COMPILES": "1"} if verbose else {}
            options = binary(*arguments, cache=cache, **variables)
            log = tmp_path_factory.mktemp("log") / "stderr"
            with log.open("w") as file:
                process = stack.enter_context(subprocess.Popen(**options, stdout=stdout, stderr=file))
            stack.callback(process.kill)
            process.log = log.read_text
            return process

        yield start


def reach(process, phase, seed=0):
    pattern, length = PHASES[phase]
    moment = re.compile(rf"{pattern}(.*\n){{{random.Random(f'{phase} {seed}').randint(1, length)}}}")
    wait_for(lambda: process.poll() is not None or moment.search(process.log()), 600, 0.01)
    assert process.poll() is None, process.log()[-3000:]


def ends(process, status, number=None):
    if number:
        process.send_signal(number)
    assert process.wait(60) == status, process.log()[-3000:]
    log = process.log()
    assert not re.search("Traceback|Exception ignored|KeyboardInterrupt|terminate called", log), log[-3000:]
    return log


def interrupt(process, seed):
    number = (signal.SIGINT, signal.SIGTERM)[seed % 2]
    assert ends(process, 128 + number, number).count("pagejax: Interrupted.") == 1


@pytest.fixture
def batch(folder, tmp_path):
    """Short requests that end one after another, and then hours of work."""
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [SHORT] * 300 + [ENDLESS] * 50)))
    return ("generate", folder, f"--prompt_file={tmp_path / 'in.jsonl'}", "--ignore_eos", *SIZES)


@pytest.mark.parametrize(("phase", "seed"), moments(["starting"], starting=2, importing=4, compiling=2))
def test_generate_before_its_first_token(start, batch, tmp_path, phase, seed):
    process = start(*batch, cache=tmp_path / "cold")
    reach(process, phase, seed)
    interrupt(process, seed)


@slow
@pytest.mark.parametrize("seed", range(3))
def test_generate_keeps_whole_results_and_a_whole_trace(start, batch, tmp_path, seed):
    trace = tmp_path / "trace.json"
    process = start(*batch, f"--trace_file={trace}", stdout=subprocess.PIPE)
    count = random.Random(seed).randrange(1, 200)
    lines = list(itertools.islice(process.stdout, count))
    process.send_signal(number := (signal.SIGINT, signal.SIGTERM)[seed % 2])
    lines += process.stdout
    ends(process, 128 + number)
    assert len(lines) >= count and [json.loads(line)["index"] for line in lines] == list(range(len(lines)))
    assert json.loads(trace.read_text())


@pytest.mark.parametrize(
    ("phase", "seed"), moments(["listening"], starting=2, listening=6, compiling=2, serving=2)
)
def test_serve(start, folder, tmp_path, compilation_cache, phase, seed):
    cache = tmp_path / "cold" if phase == "compiling" else compilation_cache
    process = start("serve", folder, "--port=0", *SIZES, cache=cache)
    reach(process, phase, seed)
    ends(process, 0, (signal.SIGTERM, signal.SIGINT)[seed % 2])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 5))])
def test_convert_while_it_saves(start, folder, dense, tmp_path, seed):
    process = start("convert", folder, f"--output={tmp_path / 'out'}", verbose=False)
    num_files = random.Random(seed).randrange(1, 6)
    wait_for(
        lambda: (
            (tmp_path / "out").exists() or sum(len(files) for *_, files in os.walk(tmp_path)) >= num_files
        ),
        120,
        0.001,
    )
    interrupt(process, seed)
    assert process.log().splitlines() == ["pagejax: Interrupted."]
    assert {path.name for path in tmp_path.glob("[!.]*")} <= {"out"}
    if (tmp_path / "out").exists():
        load_model(tmp_path / "out")
    save_checkpoint(open_model(folder), dense.params, tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path) == ["out"]


def test_simulate_leaves_a_whole_trace(start, tmp_path):
    trace = tmp_path / "trace.json"
    process = start("simulate", "--num_prompts=20000", f"--trace_file={trace}")
    wait_for(lambda: trace.exists() and trace.stat().st_size > 10_000)
    interrupt(process, seed=1)
    assert json.loads(trace.read_text())


def test_bench_while_a_server_keeps_it_waiting(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        process = start("bench", f"--base_url=http://127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0]:
            interrupt(process, seed=0)


@slow
def test_doctor(start):
    process = start("doctor")
    reach(process, "importing")
    interrupt(process, seed=1)


def test_nothing_slow_is_imported_before_signals_are_held():
    script = """
import importlib.machinery, sys, types
before = set(sys.modules)
from pagejax.runtime.cli.main import main
print(*sorted(set(sys.modules) - before))
"""
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], env=binary(cache="")["env"])
    assert loaded == b"pagejax pagejax._moved pagejax.runtime pagejax.runtime.cli pagejax.runtime.cli.main\n"


@pytest.mark.parametrize(
    ("command", "number", "status", "words"),
    [("doctor", signal.SIGINT, 130, "pagejax: Interrupted.\n"), ("serve", signal.SIGTERM, 0, "")],
)
def test_a_signal_at_the_first_import_of_main(command, number, status, words):
    script = f"""
import os, sys
from pagejax.runtime.cli.main import main
rings = [lambda: os.kill(os.getpid(), {number})]
sys.addaudithook(lambda event, _: event == "import" and rings and rings.pop()())
main()
"""
    arguments, env = [sys.executable, "-c", script, command], binary(cache="")["env"]
    process = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr) == (status, words)


HARD_PLACES = {
    "a collector callback": "gc.callbacks.append(lambda *_: (ring(), time.sleep(600))); gc.collect()",
    "a call that runs no handlers": "ring(0.1); hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
    "a grace that runs out": "signals.defer(0.1); ring(); time.sleep(600)",
    "a second signal": "count = signals.defer(1e9); ring(); any(iter(count, None)); ring(); time.sleep(600)",
    "a pipe that nobody reads": "signals.writing.acquire(); ring(); print('x' * 2**20)",
}


@pytest.mark.parametrize("place", HARD_PLACES)
def test_where_a_handler_would_be_lost(place):
    script = f"""
import gc, hashlib, os, threading, time
from pagejax.runtime.cli import signals
signals.install()
ring = lambda delay=0: threading.Timer(delay, os.kill, (os.getpid(), {signal.SIGTERM})).start()
{HARD_PLACES[place]}
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env=binary(cache="")["env"], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.wait(60) == 143
        finally:
            process.kill()


def test_a_program_that_was_cut_off_while_it_was_stored_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)})
    for name, content in {"jit_a-1-cache": "", "jit_b-2-cache": "code", "notes": ""}.items():
        (tmp_path / name).write_text(content)
    configure_jax()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["jit_b-2-cache", "notes"]


@pytest.fixture
def start_pair(start):
    def start_pair(*arguments, **options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            cluster = (f"--coordinator_address=127.0.0.1:{listener.getsockname()[1]}", "--num_processes=2")
        return [
            start(*arguments, "--dp=2", *cluster, f"--process_id={index}", **options) for index in range(2)
        ]

    return start_pair


@slow
@pytest.mark.parametrize(("targets", "statuses"), [([1], [130, 130]), ([1, 0], [130, 130]), ([0], [130, 0])])
def test_a_signal_to_any_process_ends_a_clusters_batch(start_pair, batch, tmp_path, targets, statuses):
    output = tmp_path / "out.jsonl"
    processes = start_pair(*batch, f"--output={output}")
    wait_for(lambda: output.exists() and output.read_text(), 300, 0.1)
    for index in targets:
        processes[index].send_signal(signal.SIGINT)
    for process, status in zip(processes, statuses, strict=True):
        ends(process, status)
    assert all(json.loads(line)["outputs"] for line in output.read_text().splitlines())


@slow
def test_a_cluster_drains_though_every_process_is_signalled(start_pair, folder):
    processes = start_pair("serve", folder, "--port=0", *SIZES)
    url = wait_for(lambda: re.search(r"Serving .* on (http\S+\d)", processes[0].log()), 600, 0.2)[1]
    body = {"prompt": "a", "max_tokens": 400, "n": 4, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as lines:
        next(lines)
        for process in processes:
            process.send_signal(signal.SIGTERM)
        assert sum(b'"length"' in line for line in lines) == 4
    for process in processes:
        ends(process, 0)


@slow
def test_a_follower_that_waits_for_process_0(start, folder):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        cluster = (f"--coordinator_address=127.0.0.1:{silent.getsockname()[1]}", "--num_processes=2")
        process = start("generate", folder, "--dp=2", *cluster, "--process_id=1")
        with silent.accept()[0]:
            interrupt(process, seed=1)
