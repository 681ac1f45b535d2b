"""The rotation's values and gradients, with and without the heads' norms."""

import pytest
import torch

from mixkern import rms_norm, rotary
from tests.ops.layers import check_leaves_alone, fused_heads, kept_bytes
from tests.support import (
    BACKENDS,
    DEVICE,
    DTYPES,
    assert_accurate,
    check_against_reference,
    check_plan,
    misaligned,
    randn,
    transposed,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)
either_pairing = pytest.mark.parametrize("interleaved", [False, True])


def heads(B=2, T=11, D=64, dtype=torch.bfloat16):
    return dict(zip("qk", fused_heads(B, T, D, 6, 2, dtype=dtype), strict=True))


def gains(D=64):
    return {"q_weight": randn(D), "k_weight": randn(D)}


def angles(*shape, dtype=torch.float32):
    """Halves of wider tables, as transformers' are."""
    table = randn(*shape).repeat(*[1] * (len(shape) - 1), 2)
    cos, sin = (x.to(dtype)[..., : shape[-1]] for x in (table.cos(), table.sin()))
    return {"cos": cos, "sin": sin}


@either_pairing
def test_reference_is_a_complex_product_after_a_norm(interleaved):
    (q, k), turn, weight = heads(dtype=torch.float64).values(), angles(2, 11, 8), randn(64)
    options = {"eps": 0.1, "offset": 1.0, "backend": "reference"}
    results = rotary(q, k, **turn, interleaved=interleaved, q_weight=weight, **options)

    def as_complex(x):
        x = x[..., :16]
        return torch.complex(*((x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)))

    factor = torch.complex(turn["cos"].double(), turn["sin"].double())[:, :, None]
    for x, y in zip((rms_norm(q, weight, **options), k), results, strict=True):
        torch.testing.assert_close(as_complex(y), as_complex(x) * factor)
        torch.testing.assert_close(y[..., 16:], x[..., 16:])


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_heads_of_a_fused_projection(backend, dtype):
    results = check_against_reference(rotary, heads(dtype=dtype), backend, **angles(1, 11, 32))
    assert [x.dtype for x in results] == [dtype, dtype]


@every_backend
@pytest.mark.parametrize(
    ("D", "R", "interleaved"), [(128, 128, False), (80, 32, False), (96, 64, True), (13, 6, False)]
)
def test_norms_and_partial_turns(backend, D, R, interleaved):
    tensors, turn = heads(D=D, dtype=torch.float32) | gains(D), angles(2, 11, R // 2)
    check_against_reference(rotary, tensors, backend, **turn, interleaved=interleaved, offset=1.0)


@every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of tokens past the end
def test_one_norm_alone(backend):
    tensors = heads() | {"k_weight": randn(64)}
    check_against_reference(rotary, tensors, backend, **angles(11, 32, dtype=torch.half), eps=0.0)


@every_backend
def test_frozen_weights(backend):
    check_against_reference(rotary, heads(), backend, **gains(), **angles(11, 32))


@every_backend
@pytest.mark.parametrize(
    ("view", "tokens", "table"), [(misaligned, (5,), (1, 5)), (transposed, (2, 3, 5), (3, 5))]
)
def test_any_strides_and_rank(backend, view, tokens, table):
    tensors = {"q": view(randn(*tokens, 3, 16)), "k": view(randn(*tokens, 1, 16))}
    turn = {name: view(x) for name, x in angles(*table, 8).items()}
    check_against_reference(rotary, tensors, backend, **turn, interleaved=True)


@every_backend
def test_channels_that_do_not_turn_are_copied(backend):
    tensors = heads()
    tensors["q"][..., 20] = torch.inf
    q, _ = rotary(**tensors, **angles(11, 8), backend=backend)
    assert torch.equal(q[..., 16:], tensors["q"][..., 16:])


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize(("B", "T", "R"), [(0, 3, 64), (2, 0, 64), (2, 3, 0)])
def test_empty(backend, B, T, R):
    check_against_reference(rotary, heads(B, T) | gains(), backend, **angles(T, R // 2))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_angles_get_no_gradient(backend):
    turn = {name: x.requires_grad_() for name, x in angles(1, 11, 32).items()}
    assert not any(x.requires_grad for x in rotary(**heads(), **turn, backend=backend))


@every_backend
def test_inputs_and_incoming_gradients_stay_as_they_were(backend):
    check_leaves_alone(rotary, heads() | gains(), **angles(11, 32), backend=backend)


def test_only_the_angles_are_kept():
    turn = angles(1, 11, 32)
    assert kept_bytes(rotary, heads(), **turn) == 2 * turn["cos"].nbytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": randn(11, 64).bfloat16()}, "q has shape"),
        ({"k": heads(T=10)["k"]}, "k has shape"),
        ({"k": heads(D=32)["k"]}, "k has shape"),
        ({"k": heads()["k"].float()}, "k has dtype"),
        (angles(11, 64), "cos has shape"),
        (angles(10, 32), "cos has shape"),
        (angles(3, 11, 32), "cos has shape"),
        (angles(32), "cos has shape"),
        ({"sin": randn(11, 16)}, "sin has shape"),
        (gains(32), "q_weight has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        rotary(**heads() | angles(11, 32) | change)


@pytest.mark.gpu
def test_repeated_calls_follow_a_plan():
    check_plan(rotary, heads, **angles(1, 11, 32))
    check_plan(rotary, lambda: heads() | gains(), **angles(11, 32))


@pytest.mark.gpu
def test_results_that_end_past_two_billion_elements():
    T, options = 524_300, gains(128)
    fused = torch.empty(T, 40, 128, dtype=torch.bfloat16, device=DEVICE).normal_()
    turn = {name: x.repeat(T // 4, 1) for name, x in angles(4, 64).items()}

    def tail(x, backend):
        x = x.detach().requires_grad_()
        table = {name: v[-len(x) :] for name, v in turn.items()}
        results = rotary(*x.split([32, 8], 1), **table, **options, backend=backend)
        seeds = [fused[0, 0].to(x.dtype).expand_as(y) for y in results]
        return [y[-8:] for y in (*results, *torch.autograd.grad(results, x, seeds))]

    for out, want in zip(tail(fused, "auto"), tail(fused[-8:].double(), "reference"), strict=True):
        assert_accurate(out, want, fused.dtype)
