import pytest
import torch

import mixkern
from mixkern._core.accuracy import error_bound, relative_error
from mixkern.hf.adapters.cpu_norm import normalize_step


@pytest.mark.parametrize("offset", [None, 0.0, 1.0, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_is_the_norm_in_float32_and_leaves_its_input_alone(dtype, offset):
    torch.manual_seed(0)
    sizes = torch.tensor([0, 1e-3, 1, 1e3])[:, None, None]
    x = (torch.randn(4, 1, 7168) * sizes).to(dtype)
    weight = None if offset is None else torch.randn(7168).to(dtype)
    exact = x.double()
    expected = mixkern.rms_norm(exact, weight, eps=1e-5, offset=offset or 0, backend="reference")
    with torch.autocast("cpu"):
        y = normalize_step(x, weight, 1e-5, offset or 0.0)
    assert y.dtype == torch.float32 and torch.equal(x.double(), exact)
    assert relative_error(y, expected) <= error_bound(torch.float32)
