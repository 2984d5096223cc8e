"""The binary's log."""

import logging


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("pagejax")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
