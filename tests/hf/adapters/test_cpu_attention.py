import pytest
import torch

import mixkern
from mixkern.hf.adapters.cpu_attention import attend_last
from mixkern.hf.inputs.masks import Mask
from tests.hf import tiny

PLAIN = dict(scale=None, softcap=None, sinks=None)


def heads(v_dim=8, queries=1):
    torch.manual_seed(0)
    return torch.randn(3, 6, queries, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, v_dim)


@pytest.mark.parametrize(("queries", "window"), [(1, 7), (3, None), (3, 5)])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("v_dim", [8, 4])
@pytest.mark.parametrize(
    "options", [{}, dict(softcap=0.5, scale=0.9), dict(sinks=torch.linspace(-1, 2, 6))]
)
def test_it_is_attention(options, v_dim, padded, queries, window):
    bounds = [torch.tensor([0, 3, 0]), torch.tensor([7, 6, 0])] * padded  # the last row is empty
    mask, given = Mask((queries, 7), window, 7 - queries, *bounds), heads(v_dim, queries)
    exact = [x.transpose(1, 2).double() for x in given]
    expected = mixkern.attention(*exact, **options, **mask.arguments("cpu"), backend="reference")
    tiny.assert_close(attend_last(*given, mask, PLAIN | options), expected.float())


@pytest.mark.parametrize(
    "mask",
    [
        Mask((1, 7), 6, 6),
        Mask((1, 7), None, 4),
        Mask((1, 8), None, 7),
        Mask((1, 7), None, 6, kv_start=torch.tensor([0, 3, 0])),
        Mask((1, 7), None, 6, bias=torch.zeros(3, 1, 1, 7)),
    ],
)
def test_it_leaves_other_masks_alone(mask):
    assert attend_last(*heads(), mask, PLAIN) is None
