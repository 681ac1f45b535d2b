"""The delta rule's backward pass. No kernel uses atomics, so it repeats bit for bit.

It keeps nothing from the forward pass: it prepares the chunks again, and scans them both ways.
"""

from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._device.gpu import gpu_of
from mixkern._device.pieces import RaggedBatch
from mixkern._device.plans import allocate_like, planned, rehearsed
from mixkern._device.pools import clear_padding
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import (
    backward_by_channel,
    backward_by_head,
    configs,
    hopper_gradients,
    hopper_scan,
    scan,
)
from mixkern.ops.delta_rule.kernels.backward_gates import (
    add_terms,
    allocate_terms,
    fill_first_gates,
)
from mixkern.ops.delta_rule.kernels.chunks import by_token, operand_dtype
from mixkern.ops.delta_rule.kernels.cuts import tabulate_cuts
from mixkern.ops.delta_rule.kernels.prepare import prepare
from mixkern.ops.delta_rule.kernels.schedule import (
    schedule_of,
    wholes,
)
from mixkern.ops.delta_rule.kernels.trails import allocate_trail


@planned
@rehearsed
def backward(call: Rule, do: Tensor, dfinal: Tensor | None) -> Gradients:
    v, batch = call.v, RaggedBatch(call.v, call.cu_seqlens, call.seq_idx)
    problem = configs.problem_of(call, wholes(batch), do)
    config, schedule = configs.choose("backward", problem, gpu_of(v)), schedule_of(batch)
    dq, dk, dv, dg, dbeta, dinitial = map(allocate_like, call.inputs)
    forward, back = (allocate_trail(call, x, batch, config.chunk) for x in (call.initial, dfinal))
    serial, trails = (do, dv, dinitial, dfinal), (forward, back)
    if isinstance(config, configs.Pipelined):
        terms = allocate_terms(call)
        hopper_scan.fill_trails(call, serial, trails, schedule, config)
        hopper_gradients.fill_gradients(call, (do, dq, dk), terms, trails, batch, config)
        add_terms(call, dg, dbeta, terms, batch, config.chunk)
    elif problem.by_channel:
        key_pairs = by_token(v, problem.heads, config.chunk, operand_dtype(v.dtype))
        cuts = tabulate_cuts(v, config.chunk)
        prepared, found = prepare(call, batch, config, cuts, key_pairs), (dq, dk, dg, dbeta)
        scan.fill_trails(call, serial, trails, prepared, batch, schedule, config)
        given = *trails, *prepared
        backward_by_channel.fill_gradients(call, do, found, given, cuts, key_pairs, batch, config)
    else:
        prepared, terms = prepare(call, batch, config), allocate_terms(call)
        scan.fill_trails(call, serial, trails, prepared, batch, schedule, config)
        given = *trails, *prepared
        backward_by_head.fill_gradients(call, (do, dq, dk), terms, given, batch, config)
        add_terms(call, dg, dbeta, terms, batch, config.chunk)
    if dinitial is not None:
        fill_first_gates(call, dg, dinitial, batch, schedule)
    for gradient in (dq, dk, dv, dg, dbeta):
        clear_padding(gradient, batch)
    return dq, dk, dv, dg, dbeta, dinitial
