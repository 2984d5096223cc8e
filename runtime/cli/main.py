"""The `pagejax` binary's entry. Until `main` begins, Ctrl-C gives a traceback, so it imports nothing else."""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum first


def main() -> None:
    # A signal waits here until `signals.install` can act on it.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, (_signal.SIGINT, _signal.SIGTERM))
    from pagejax.runtime.cli.dispatch import run_command_line

    run_command_line()
