"""The delta rule's backward pass. No kernel uses atomics, so it repeats bit for bit.

It keeps nothing from the forward pass: it prepares the chunks again, and scans them both ways.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.addressing import strided
from mixkern._device.gpu import gpu_of
from mixkern._device.pieces import RaggedBatch
from mixkern._device.plans import allocate_like, planned, rehearsed
from mixkern._device.pools import clear_padding
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import (
    backward_by_channel,
    backward_by_head,
    hopper_by_channel,
    hopper_by_head,
    hopper_prepare,
    hopper_scan,
    scan,
)
from mixkern.ops.delta_rule.kernels.backward_gates import (
    add_terms,
    allocate_terms,
    fill_first_gates,
)
from mixkern.ops.delta_rule.kernels.chunks import by_token, operand_dtype
from mixkern.ops.delta_rule.kernels.configs import Chunked, Pipelined, choose, problem_of
from mixkern.ops.delta_rule.kernels.cuts import tabulate_cuts
from mixkern.ops.delta_rule.kernels.prepare import prepare
from mixkern.ops.delta_rule.kernels.schedule import Schedule, schedule_of, wholes
from mixkern.ops.delta_rule.kernels.trails import Trail, allocate_trail


class _Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None


class _Pass(NamedTuple):
    call: Rule
    do: Tensor
    serial: tuple[Tensor | None, ...]  # what the scans take: do, dv, dinitial and dfinal
    trails: tuple[Trail, Trail]
    batch: RaggedBatch
    schedule: Schedule


def _by_head(work: _Pass, found: _Gradients, config: Chunked | Pipelined) -> None:
    call, do, serial, trails, batch, schedule = work
    terms, flows = allocate_terms(call), (do, found.q, found.k)
    if isinstance(config, Pipelined):
        fetched = hopper_prepare.prepare(call, batch, config)
        hopper_scan.fill_trails(call, serial, trails, fetched, schedule, config)
        hopper_by_head.fill_gradients(call, flows, terms, trails, batch, config.keys)
    else:
        prepared = prepare(call, batch, config, None)
        scan.fill_trails(call, serial, trails, prepared, schedule, config)
        backward_by_head.fill_gradients(call, flows, terms, (*trails, *prepared), batch, config)
    add_terms(call, found.g, found.beta, terms, batch, config.chunk)


def _by_channel(work: _Pass, found: _Gradients, config: Chunked | Pipelined) -> None:
    call, do, serial, trails, batch, schedule = work
    H, K = call.g.shape[2:]
    key_pairs = by_token(do, H, config.chunk, operand_dtype(call.v.dtype))
    shares = tuple(by_token(do, H, K, torch.float32) for _ in range(2))
    targets = strided(found.g), strided(found.beta), *shares
    if isinstance(config, Pipelined):
        prepared = hopper_prepare.prepare(call, batch, config, key_pairs)
        assert prepared is not None
        hopper_scan.fill_trails(call, serial, trails, prepared, schedule, config)
        given = *trails, prepared[0], key_pairs
        hopper_by_channel.fill_shares(call, do, targets, given, batch, config.keys)
    else:
        cuts = tabulate_cuts(call.v, config.chunk)
        prepared = prepare(call, batch, config, cuts, key_pairs)
        scan.fill_trails(call, serial, trails, prepared, schedule, config)
        tables = cuts, key_pairs, *trails, *prepared
        backward_by_channel.fill_shares(call, do, targets, tables, batch, config)
    backward_by_channel.add_shares(call, (found.q, found.k), shares, prepared[0].norms, batch)


@planned
@rehearsed
def backward(call: Rule, do: Tensor, dfinal: Tensor | None) -> Gradients:
    batch = RaggedBatch(call.v, call.cu_seqlens, call.seq_idx)
    problem = problem_of(call, wholes(batch), do)
    config, schedule = choose("backward", problem, gpu_of(do)), schedule_of(batch)
    found = _Gradients(*map(allocate_like, call.inputs))
    forward, back = (allocate_trail(call, x, batch, config.chunk) for x in (call.initial, dfinal))
    work = _Pass(call, do, (do, found.v, found.initial, dfinal), (forward, back), batch, schedule)
    (_by_channel if problem.by_channel else _by_head)(work, found, config)
    if found.initial is not None:
        fill_first_gates(call, found.g, found.initial, batch, schedule)
    for gradient in found[:5]:
        clear_padding(gradient, batch)
    return tuple(found)
