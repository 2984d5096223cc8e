"""`pagejax doctor` with one backend. The test of the binary has them all."""

import os

import pytest
from absl import flags

from pagejax.pallas_kernels import selfcheck
from pagejax.runtime.cli import doctor


def test_its_status_tells_whether_the_backends_work(monkeypatch, capsys):
    def run():
        with pytest.raises(SystemExit) as caught:
            doctor.run(flags.FlagValues(), [])
        return caught.value.code, capsys.readouterr().out.splitlines()[-1]

    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr("pagejax.pallas_kernels.attention.backends.BACKENDS", ("xla",))
    status, line = run()
    assert status == 0 and line.startswith("xla") and ": ok" in line
    monkeypatch.setattr(selfcheck, "run", lambda *_, **__: 1 / 0)
    status, line = run()
    assert status == 1 and "FAILED: division by zero" in line
