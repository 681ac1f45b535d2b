import inspect
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from mixkern._core.records import Flattening


class Inner(NamedTuple):
    offsets: Tensor
    longest: int | None


class Outer(NamedTuple):
    scale: float
    x: Tensor
    bound: int | Tensor | None
    inner: Inner | None


def typed(call: Outer, backend: str, extra: Tensor | None = None):
    return call, backend, extra


FLAT = Flattening(inspect.signature(typed).parameters.values())
X, Y, Z = torch.zeros(3)


@pytest.mark.parametrize("bound", [0, Y, None])
@pytest.mark.parametrize("inner", [None, Inner(Z, None), Inner(Z, 0)])
def test_records_come_back_as_they_went_in(bound, inner):
    call = Outer(0.5, X, bound, inner)
    through = FLAT.taking_records(FLAT.taking_leaves(typed))
    rebuilt, backend, extra = through(call, "auto")
    assert (type(rebuilt), type(rebuilt.inner), backend, extra) == (
        Outer,
        type(inner),
        "auto",
        None,
    )
    assert rebuilt.scale == 0.5 and rebuilt.x is X and rebuilt.bound is bound
    assert all(a is b for a, b in zip(rebuilt.inner or (), inner or (), strict=True))


def test_tensors_come_first():
    leaves = FLAT.taking_records(lambda *leaves: leaves)(Outer(0.5, X, Y, Inner(Z, 7)), "auto", X)
    assert [torch.is_tensor(x) for x in leaves] == [True] * FLAT.tensor_count + [False] * 4
