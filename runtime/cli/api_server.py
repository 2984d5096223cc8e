"""The entry of the processes that `pagejax serve` starts. It is no command."""

import sys

from pagejax.runtime.cli.logs import log_to_stderr
from pagejax.runtime.server.processes.api_server import main

if __name__ == "__main__":
    log_to_stderr()
    main(*map(int, sys.argv[1:]))
