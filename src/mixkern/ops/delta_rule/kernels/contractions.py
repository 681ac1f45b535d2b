"""Sums over the value channels of a chunk, from the two trails. Results are in true units.

S and W are in one unit for each channel, and dS and Z in another. So the left factor of each
product is weighted by both, relative to the largest channel's, which is `top`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mixkern._device.addressing import load
from mixkern._device.arithmetic import dot
from mixkern._device.slots import slot_at
from mixkern.ops.delta_rule.kernels.scaling import power_from, reciprocal, unit_of


class Head(NamedTuple):
    """One value head's chunk."""

    piece: Any
    head: Any
    top: Any
    entering: Any  # the slot of S, or −1
    leaving: Any  # and of dS
    forward: Any
    back: Any


@triton.jit
def _units(trail: tl.tuple, piece: tl.tuple, head: tl.tensor, p: tl.tensor, V: tl.constexpr) -> Any:
    return power_from(load(trail.units, (piece.row, piece.start, head, p), p < V))


@triton.jit
def head_at(
    forward: tl.tuple,
    back: tl.tuple,
    sequences: tl.tuple,
    piece: tl.tuple,
    head: tl.tensor,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    p = tl.arange(0, 128 if V <= 128 else 256)
    top = unit_of(tl.max(_units(forward, piece, head, p, V) * _units(back, piece, head, p, V)))
    entering = slot_at(forward.saved, sequences, piece, piece.start, piece.initial, CHUNK)
    leaving = slot_at(back.saved, sequences, piece, piece.stop, piece.final, CHUNK)
    return Head(piece, head, top, entering, leaving, forward, back)


@triton.jit
def _weights(own: tl.tuple, p: tl.tensor, V: tl.constexpr, TRUE: tl.constexpr) -> tl.tensor:
    """For a left factor from a trail or, if TRUE, for a gradient in true units."""
    weights = _units(own.forward, own.piece, own.head, p, V)
    if not TRUE:
        weights *= _units(own.back, own.piece, own.head, p, V)
    return weights * reciprocal(own.top)


@triton.jit
def _rows(x: tl.tuple, own: tl.tuple, p: tl.tensor, V: tl.constexpr, CHUNK: tl.constexpr) -> Any:
    tokens = own.piece.start + tl.arange(0, CHUNK)[:, None]
    mask = (tokens < own.piece.stop) & (p < V)[None, :]
    return load(x, (own.piece.row, tokens, own.head, p[None, :]), mask)


@triton.jit
def _state(
    trail: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    p: tl.tensor,
    c: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    mask = (slot >= 0) & (p < V)[:, None] & (c < K)[None, :]
    return load(trail.saved.states, (slot, head, p[:, None], c[None, :]), mask)


@triton.jit
def between_tokens(
    own: tl.tuple,
    do: tl.tuple,
    m: tl.tensor,
    v: tl.tuple,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """G Wᵀ, −Z Wᵀ and Z·V, which below the diagonal are the gradients of P, A⁻¹ and βn."""
    dtype: tl.constexpr = own.back.tokens.pointer.dtype.element_ty
    dP, dL = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    dwrite = tl.zeros((CHUNK,), tl.float32)
    for part in range(0, V, VALUES):
        p = part + tl.arange(0, VALUES)
        W = tl.trans(_rows(own.forward.tokens, own, p, V, CHUNK))
        G = _rows(do, own, p, V, CHUNK).to(tl.float32) * m[:, None]
        dP = dot((G * _weights(own, p, V, True)[None, :]).to(dtype), W, dP)
        Z = _rows(own.back.tokens, own, p, V, CHUNK).to(tl.float32)
        dL = dot((Z * _weights(own, p, V, False)[None, :]).to(dtype), W, dL)
        Z *= _units(own.back, own.piece, own.head, p, V)[None, :]
        dwrite += tl.sum(Z * _rows(v, own, p, V, CHUNK).to(tl.float32), 1)
    return dP * own.top, dL * -own.top, dwrite


@triton.jit
def with_state(
    own: tl.tuple,
    x: tl.tuple,
    m: tl.tensor,
    trail: tl.tuple,
    slot: tl.tensor,
    c: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
) -> tl.tensor:
    """x times the key channels c of `trail`'s state. x is the other trail's tokens, or m·dO."""
    dtype: tl.constexpr = own.back.tokens.pointer.dtype.element_ty
    out = tl.zeros((CHUNK, c.shape[0]), tl.float32)
    for part in range(0, V, VALUES):
        p = part + tl.arange(0, VALUES)
        rows = _rows(x, own, p, V, CHUNK).to(tl.float32)
        if m is not None:
            rows *= m[:, None]
        rows *= _weights(own, p, V, m is not None)[None, :]
        out = dot(rows.to(dtype), _state(trail, slot, own.head, p, c, K, V), out)
    return out * own.top


@triton.jit
def between_states(
    own: tl.tuple, c: tl.tensor, K: tl.constexpr, V: tl.constexpr, VALUES: tl.constexpr
) -> tl.tensor:
    """S·dS for the key channels c, which is the gradient of the chunk's whole decay."""
    out = tl.zeros((VALUES, c.shape[0]), tl.float32)
    for part in range(0, V, VALUES):
        p = part + tl.arange(0, VALUES)
        S = _state(own.forward, own.entering, own.head, p, c, K, V).to(tl.float32)
        dS = _state(own.back, own.leaving, own.head, p, c, K, V).to(tl.float32)
        out += S * dS * _weights(own, p, V, False)[:, None]
    return tl.sum(out, 0) * own.top
