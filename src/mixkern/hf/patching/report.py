"""The report on a model that has been patched."""

import torch
from torch import nn

from mixkern.hf.adapters.adapter import Layer
from mixkern.hf.patching.plan import Plan
from mixkern.ops.quant import Float8Cache
from mixkern.patch_report import PatchReport, Replaced


def make_report(model: nn.Module, plan: Plan) -> PatchReport:
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    layers = sorted(plan.layers, key=lambda x: order[x.path])
    replaced = [Replaced(x.path, type(x.module).__name__, _operation(x)) for x in layers]
    return PatchReport(type(model).__name__, tuple(replaced), plan.left)


def _operation(layer: Layer) -> str:
    reasons = [
        f"its {name} is {size}, and they take up to {limit}"
        for name, size, limit in layer.adapter.sizes(layer.module)
        if size > limit
    ]
    if any(weight.dtype == torch.float64 for weight in layer.module.parameters()):
        reasons.append("they do not compute in float64")
    note = f", without the GPU kernels: {reasons[0]}" if reasons else ""
    mode = ", in FP8 while training" if isinstance(layer.state, Float8Cache) else ""
    return layer.adapter.operation + mode + note
