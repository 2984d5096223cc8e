"""Runs the kernel tests of the device's own backend on the device."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.device.context import Context

_ROOT = Path(__file__).resolve().parents[2]
_MAX_WORKERS = 12
_PROBE = """
import json, sys, jax
from benchmarks.device.workloads import measured_backend, why_not_measured
backend = sys.argv[1] or measured_backend()
print(json.dumps([jax.default_backend(), backend, why_not_measured(backend)]))
"""


def run(context: Context, backend: str | None = None) -> dict[str, Any]:
    # Asked in a process that ends, because a TPU serves only one process at a time.
    probe = [sys.executable, "-c", _PROBE, backend or ""]
    answer = subprocess.run(probe, stdout=subprocess.PIPE, text=True, check=True).stdout
    platform, backend, reason = json.loads(answer.splitlines()[-1])
    if reason:
        return {"not_run": reason}
    if platform == "cpu":
        context.describe_device()
    selection = f"{backend} and test_decode_only" if context.toy else backend
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-k", selection]
    if platform == "gpu" and importlib.util.find_spec("xdist"):
        command.append(f"--numprocesses={min(os.cpu_count() or 1, _MAX_WORKERS)}")
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command += [f"--junitxml={results}", "tests/pallas_kernels"]
        status = subprocess.run(command, cwd=_ROOT, env=environment, check=False).returncode
        cases = list(ElementTree.parse(results).iter("testcase"))
    failed = [case.get("name") for case in cases if case.findall("failure") or case.findall("error")]
    num_skipped = sum(bool(case.findall("skipped")) for case in cases)
    num_passed = len(cases) - len(failed) - num_skipped
    summary = {"platform": platform, "backend": backend, "passed": num_passed, "skipped": num_skipped}
    return summary | ({"error": f"pytest's exit status is {status}", "failed": failed} if status else {})
