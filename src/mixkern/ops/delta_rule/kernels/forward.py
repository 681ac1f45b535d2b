"""The delta rule's forward pass."""

import torch
from torch import Tensor

from mixkern._device.gpu import gpu_of
from mixkern._device.pieces import RaggedBatch
from mixkern._device.plans import allocate, planned, rehearsed
from mixkern._device.pools import clear_padding
from mixkern.ops.delta_rule.inputs import Rule
from mixkern.ops.delta_rule.kernels import configs, hopper_prepare, hopper_scan, scan
from mixkern.ops.delta_rule.kernels.cuts import tabulate_cuts
from mixkern.ops.delta_rule.kernels.prepare import prepare
from mixkern.ops.delta_rule.kernels.schedule import schedule_of, wholes
from mixkern.ops.delta_rule.kernels.tokens import redo_spoilt


@planned
@rehearsed
def forward(call: Rule, keep_final: bool) -> tuple[Tensor, Tensor]:
    v, (H, V), K = call.v, call.v.shape[2:], call.k.shape[3]
    batch = RaggedBatch(v, call.cu_seqlens, call.seq_idx)
    config = configs.choose("forward", configs.problem_of(call, wholes(batch)), gpu_of(v))
    o = allocate(v, *v.shape)
    final = allocate(v, batch.states if keep_final else 0, H, K, V, dtype=torch.float32)
    kept, schedule = final if keep_final else None, schedule_of(batch)
    if isinstance(config, configs.Pipelined):
        fetched = hopper_prepare.prepare(call, batch, config)
        hopper_scan.fill_outputs(call, o, kept, fetched, schedule, config)
    else:
        cuts = tabulate_cuts(v, config.chunk) if call.g.ndim == 4 else None
        scan.fill_outputs(call, o, kept, prepare(call, batch, config, cuts), schedule, config)
    redo_spoilt(call, o, kept, batch, schedule)
    clear_padding(o, batch)
    return o, final
