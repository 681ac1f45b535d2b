import logging

import pytest

pytest.importorskip("triton")

from mixkern._device import gpu


def choose(rows, wide=False):
    return rows, 128 if wide else 64


choose.__module__ = "mixkern.ops.attention.paged.kernels.configs"


def test_a_chooser_logs_the_op_the_problem_and_the_choice(caplog):
    with caplog.at_level(logging.DEBUG, "mixkern"):
        assert gpu.chooser(choose)(8, wide=True) == (8, 128)
    message = "attention.paged: rows=8, wide=True -> (8, 128)"
    assert caplog.record_tuples == [("mixkern", logging.DEBUG, message)]


def test_a_chooser_describes_nothing_above_the_debug_level(caplog):
    class Unprintable:
        def __repr__(self):
            raise AssertionError("the problem was described")

    rows = Unprintable()
    with caplog.at_level(logging.INFO, "mixkern"):
        assert gpu.chooser(choose)(rows) == (rows, 64)
    assert not caplog.records
