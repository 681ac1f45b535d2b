"""Which kernel a pass takes on each GPU."""

import pytest

pytest.importorskip("triton")

from mixkern._device import gpu
from mixkern.ops.attention.kernels.configs import Problem, choose

H100, A100 = gpu.Gpu(90, 132, 232448), gpu.Gpu(80, 108, 166912)
PREFILL = Problem(
    lanes=8,
    length=4096,
    rows=4 * 4096,
    group=4,
    keys=4096,
    windowed=False,
    dim=128,
    v_dim=128,
    element_bytes=2,
    biased=False,
    packed=False,
    dropout=False,
    tiled=True,
)


@pytest.mark.parametrize(
    ("card", "changes", "forward", "backward"),
    [
        (H100, {}, "hopper", "hopper"),
        (A100, {}, "triton", "triton"),
        (H100, {"tiled": False}, "triton", "triton"),
        (H100, {"biased": True}, "triton", "triton"),
        (H100, {"element_bytes": 4}, "triton", "triton"),
        (H100, {"windowed": True, "keys": 128}, "hopper", "triton"),
        (H100, {"rows": 4}, "decode", "triton"),
        (H100, {"rows": 4, "keys": 100}, "triton", "triton"),
        (H100, {"rows": 4, "packed": True}, "triton", "triton"),
        (H100, {"rows": 4, "dropout": True}, "triton", "triton"),
        (H100, {"dropout": True}, "hopper", "hopper"),
        (H100, {"rows": 128}, "decode", "hopper"),
        (H100, {"rows": 128, "lanes": 512}, "hopper", "hopper"),
        (H100, {"dim": 512}, "wide", "wide"),
        (H100, {"v_dim": 264, "windowed": True, "keys": 128}, "wide", "wide"),
        (H100, {"dim": 512, "rows": 64, "lanes": 512}, "triton", "triton"),
        (H100, {"dim": 512, "biased": True}, "triton", "triton"),
        (H100, {"dim": 512, "rows": 4}, "decode", "triton"),
        (A100, {"dim": 512}, "triton", "triton"),
    ],
    ids=str,
)
def test_each_pass_takes_its_kernel(monkeypatch, card, changes, forward, backward):
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    problem = PREFILL._replace(**changes)
    assert choose(problem, card).kernel == forward
    assert choose(problem, card, backward=True).kernel == backward
