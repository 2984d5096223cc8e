"""Counts Python's work, which no load on the machine changes."""

import sys


def count_lines(function, within=""):
    """The lines of Python that a call runs, in the files whose path has `within`."""
    count = 0

    def trace(frame, event, _argument):
        nonlocal count
        count += event == "line"
        return trace if within in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count
