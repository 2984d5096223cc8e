"""Splits a test's cases between `make test` and `make test-all`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(quick, cases):
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]
