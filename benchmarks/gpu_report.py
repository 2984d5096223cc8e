"""Tests and measures pagejax on the accelerator at hand, without a network.

    python benchmarks/gpu_report.py --output report.json
    python benchmarks/gpu_report.py --parts sweep --update-table    # tunes the kernels for this GPU
    python benchmarks/gpu_report.py --parts mosaic.tests mosaic.sweep mosaic.race --update-table
    python benchmarks/gpu_report.py --toy                           # proves the script on a CPU

It serves GPUs and TPUs. The parts that say most run first, each in a process of its own, and the report is
rewritten after each, so a crash costs no other result. The exit status is 1 if a part failed; a missed
target is only reported.
"""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

# Name: time limit in seconds. A part is `run(context: Context) -> dict` in benchmarks/device/<name>.py.
PARTS = {
    "kernel_tests": 150,
    "mosaic.tests": 300,
    "ceilings": 40,
    "engine": 240,
    "mosaic.sweep": 360,
    "mosaic.race": 360,
    "quantized.engine": 600,
    "quantized.products": 360,
    "small_model": 90,
    "experts": 240,
    "recent": 780,
    "recurrent": 300,
    "sweep": 150,
    "attention": 150,
    "cache_kinds": 300,
    "throughput": 300,
    "engine_peer": 300,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--output", type=Path, default=Path("gpu_report.json"), help="default: %(default)s")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, whose timings mean nothing")
    parser.add_argument(
        "--update-table", action="store_true", help="store the best tilings, and a win of mosaic"
    )
    parser.add_argument("--time-limit", type=float, help="seconds for each part, in place of its own limit")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)  # a part, and the file for its result
    arguments = parser.parse_args()
    if arguments.update_table and (
        arguments.toy or not {"sweep", "mosaic.sweep", "mosaic.race"} & {*arguments.parts}
    ):
        parser.error("--update-table needs sweep, mosaic.sweep or mosaic.race at full size")
    return arguments


def run_here(arguments: argparse.Namespace, name: str, result_file: str) -> None:
    from benchmarks.device.context import Context

    earlier = json.loads(arguments.output.read_text())
    context = Context(toy=arguments.toy, update_table=arguments.update_table, earlier=earlier)
    result = importlib.import_module(f"benchmarks.device.{name}").run(context)
    Path(result_file).write_text(json.dumps(result))


def run_in_subprocess(arguments: argparse.Namespace, name: str) -> dict[str, Any]:
    """The part's result, which has an "error" if it failed."""
    time_limit = arguments.time_limit or PARTS[name]
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder) / "result.json"
        command = [
            sys.executable,
            "-m",
            "benchmarks.gpu_report",
            *sys.argv[1:],
            "--child",
            name,
            str(result_file),
        ]
        with subprocess.Popen(command, env=environment, process_group=0) as process:
            try:
                status = process.wait(time_limit)
            except subprocess.TimeoutExpired:
                return {"error": f"no result in {time_limit} s; raise --time-limit"}
            finally:
                if process.poll() is None:  # its own children hold the device too
                    os.killpg(process.pid, signal.SIGKILL)
        if status != 0:
            return {"error": f"exit status {status}"}
        return dict(json.loads(result_file.read_text()))


def main() -> int:
    arguments = parse_arguments()
    if arguments.child:
        run_here(arguments, *arguments.child)
        return 0
    report: dict[str, dict[str, Any]] = {}
    arguments.output.write_text("{}")
    for name in (name for name in PARTS if name in arguments.parts):
        print(f"== {name}", flush=True)
        start = time.monotonic()
        report[name] = run_in_subprocess(arguments, name)
        report[name] |= {"toy": arguments.toy, "part_seconds": round(time.monotonic() - start, 1)}
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    for name, result in report.items():
        print(f"{name}: {result.get('error') or result.get('not_run', 'done')} ({result['part_seconds']} s)")
    return int(any("error" in result for result in report.values()))


if __name__ == "__main__":
    sys.exit(main())
