import pytest

from mixkern import attention
from tests.ops.attention.cases import BF16, ON_HOPPER, inputs
from tests.support import check_against_reference, needs_triton


@needs_triton
@pytest.mark.parametrize(
    ("slots", "lanes", "section", "programs", "load"),
    [(4, 1, 1, 2, 5), (4, 1, 1, 3, 4), (2, 4, 1, 4, 4), (2, 4, 4, 4, 3), (3, 2, 1, 1, 12)],
)
def test_loads_worked_out_by_hand(slots, lanes, section, programs, load):
    from mixkern.ops.attention.kernels.balance import heaviest_load

    assert heaviest_load(slots, lanes, section, programs) == load


@pytest.mark.parametrize("causal", [pytest.param(x, marks=ON_HOPPER) for x in (True, False)])
def test_many_short_rows_go_lane_by_lane(caplog, causal):
    tensors = inputs(B=32, Tq=500, Tk=500, Hq=16, Hkv=8, D=128, dtype=BF16)
    with caplog.at_level("DEBUG", "mixkern"):
        check_against_reference(attention, {x: tensors[x] for x in "qkv"}, "triton", causal=causal)
    assert causal is False or "section_heads=1," in caplog.text
