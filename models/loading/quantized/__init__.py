"""Checkpoints that were published quantised: a file for each format, and `checkpoint.py` to apply one."""
