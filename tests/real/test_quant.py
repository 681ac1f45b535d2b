"""Trained weights, and activations whose outliers reach 26,880."""

import pytest

from tests.ops.quant.cases import MAIN, assert_same, check_group
from tests.support import BACKENDS

pytestmark = [pytest.mark.parametrize("backend", BACKENDS), pytest.mark.parametrize("recipe", MAIN)]


@pytest.mark.slow
def test_matrices_of_different_widths(real, recipe, backend):
    tensors = [real[name] for name in ("hidden", "q_proj", "down_proj", "embedding")]
    group, expected = check_group(MAIN[recipe], backend, tensors)
    for out, want in zip(group.dequantize(), expected, strict=True):
        assert_same(out, want.dequantize())
