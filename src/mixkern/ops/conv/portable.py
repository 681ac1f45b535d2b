"""The convolution in plain PyTorch, a block of tokens at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import Gradients
from mixkern._core.checks import wide
from mixkern._core.portable import silu_slope, widened
from mixkern._core.sequences import Run, runs_of, state_count
from mixkern.ops.conv.inputs import Convolution

BLOCK = 256


def forward(call: Convolution, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, (C, W), taps = call.x, call.weight.shape, _taps(call)
    y = x.new_zeros(x.shape)
    final = x.new_empty(state_count(x, call.cu_seqlens) if keep_final else 0, W - 1, C)
    for run in runs_of(x, call.cu_seqlens, call.seq_idx):
        for start, stop in _blocks(run):
            out = _convolve(_inputs(call, run, start, stop), taps, call.bias)
            y[run.rows, start:stop] = F.silu(out) if call.silu else out
        if keep_final and run.final is not None:
            final[run.final] = _inputs(call, run, run.stop, run.stop)
    return y, final


def step(call: Convolution, _: bool) -> tuple[Tensor, Tensor]:
    """y and the new states, for a call with no T axis."""
    assert call.initial is not None
    held, W = call.initial.shape[1], call.weight.shape[1]
    window = torch.cat([call.initial, call.x.unsqueeze(1)], 1)
    reached = window if held < W else window[:, -W:]
    reached, weight, bias = widened(wide(call.x.dtype), reached, call.weight, call.bias)
    y = (reached * weight.T).sum(1)
    y = y if bias is None else y.add_(bias)
    y = F.silu(y, inplace=True) if call.silu else y
    return y.to(call.x.dtype).contiguous(), window.narrow(1, 1, held)


def backward(call: Convolution, dy: Tensor, dfinal: Tensor | None) -> Gradients:
    x, (C, W), taps = call.x, call.weight.shape, _taps(call)
    dx, dtaps, dbias = x.new_zeros(x.shape), torch.zeros_like(taps), taps.new_zeros(C)
    dinitial = None if call.initial is None else call.initial.new_zeros(call.initial.shape)
    for run in runs_of(x, call.cu_seqlens, call.seq_idx):
        dstate = taps.new_zeros(len(x[run.rows]), W - 1, C)
        if dfinal is not None and run.final is not None:
            dstate = dfinal[run.final].to(taps.dtype)
        for start, stop in reversed(list(_blocks(run))):
            inputs, count = _inputs(call, run, start, stop), stop - start
            grad = dy[run.rows, start:stop].to(taps.dtype)
            if call.silu:
                grad = grad * silu_slope(_convolve(inputs, taps, call.bias))
            dinputs = F.pad(dstate, (0, 0, count, 0))
            for w, tap in enumerate(taps):
                dinputs[:, w : w + count].addcmul_(grad, tap)
                dtaps[w] += (grad * inputs[:, w : w + count]).sum((0, 1))
            dbias += grad.sum((0, 1))
            dstate, dx[run.rows, start:stop] = dinputs[:, : W - 1], dinputs[:, W - 1 :]
        if dinitial is not None and run.initial is not None:
            dinitial[run.initial] = dstate
    return dx, dtaps.T, dbias, dinitial


def _blocks(run: Run) -> Iterator[tuple[int, int]]:
    return ((start, min(start + BLOCK, run.stop)) for start in range(run.start, run.stop, BLOCK))


def _taps(call: Convolution) -> Tensor:
    return call.weight.T.to(wide(call.x.dtype)).contiguous()


def _inputs(call: Convolution, run: Run, start: int, stop: int) -> Tensor:
    """The inputs of tokens start..stop, after the W − 1 before them."""
    reach = start - (call.weight.shape[1] - 1)
    inputs = call.x[run.rows, max(reach, run.start) : stop].to(wide(call.x.dtype))
    if reach >= run.start:
        return inputs
    if call.initial is None or run.initial is None:
        return F.pad(inputs, (0, 0, run.start - reach, 0))
    state = call.initial[run.initial, reach - run.start :].to(inputs.dtype)
    return torch.cat([state, inputs.expand(len(state), -1, -1)], dim=1)


def _convolve(inputs: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    count = inputs.shape[1] - (len(taps) - 1)
    out = inputs[:, :count] * taps[0]
    for w in range(1, len(taps)):
        out.addcmul_(inputs[:, w : w + count], taps[w])
    return out if bias is None else out.add_(bias.to(out.dtype))
