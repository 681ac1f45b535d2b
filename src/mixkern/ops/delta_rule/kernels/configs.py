"""Choosing the delta rule's tiles, from the shape, the dtype and the GPU."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from mixkern._device.gpu import Gpu, cdiv, chooser, power_of_2, tma_ready
from mixkern.ops.delta_rule.inputs import Rule


class Problem(NamedTuple):
    sequences: int
    heads: int  # of values
    group: int  # value heads to a key head
    K: int
    V: int
    dtype: torch.dtype
    by_channel: bool
    tma_ready: bool  # q, k, v and the gradient of o


class Tiles(NamedTuple):
    values: int  # of a state's V axis
    keys: int  # of its K axis
    warps: int
    stages: int = 1
    registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Chunked(NamedTuple):
    chunk: int
    heads: int  # the value heads that one program prepares, from one Q Kᵀ and K Kᵀ
    prepare: Tiles
    outputs: Tiles
    states: Tiles
    gradients: Tiles
    lanes: int  # programs that share a batch's sequences, for one part of one head


class Pipelined(NamedTuple):
    """The Hopper kernels."""

    keys: int
    values: int
    fused: bool  # whether the scan prepares its own chunks
    key_slots: int  # chunks of q and k in flight in the scan
    value_slots: int  # and of v
    lanes: int
    chunk: int = 64


def problem_of(call: Rule, sequences: int, *more: Tensor) -> Problem:
    (Hk, K), (Hv, V) = call.k.shape[-2:], call.v.shape[-2:]
    ready = K % 8 == V % 8 == 0 and all(map(_is_addressable, (call.q, call.k, call.v, *more)))
    return Problem(sequences, Hv, Hv // Hk, K, V, call.v.dtype, call.g.ndim == call.v.ndim, ready)


def _is_addressable(x: Tensor) -> bool:
    """Hopper's descriptors have one axis for the rows and the tokens."""
    b, T = x.shape[:2]
    return tma_ready(x) and (1 in (b, T) or x.stride(0) == T * x.stride(1)) and b * T < 2**31 - 1


@overload
def choose(
    pass_: Literal["forward", "backward"], problem: Problem, gpu: Gpu
) -> Chunked | Pipelined: ...
@overload
def choose(pass_: Literal["tokens"], problem: Problem, gpu: Gpu) -> Tiles: ...
@chooser
def choose(pass_: str, problem: Problem, gpu: Gpu) -> Chunked | Pipelined | Tiles:
    if pass_ == "tokens":
        return Tiles(32, power_of_2(problem.K, 32), 8)
    usual = problem.dtype != torch.float32 and problem.K <= 128
    if gpu.hopper and usual and problem.tma_ready:
        return pipelined(pass_, problem, gpu)
    return _chunked(problem, gpu)


def fills_the_chip(programs: int, gpu: Gpu) -> bool:
    """Below this, preparing on all multiprocessors saves more time than its traffic takes."""
    return 3 * programs > 2 * gpu.multiprocessors


def pipelined(pass_: str, problem: Problem, gpu: Gpu) -> Pipelined:
    keys, ways = power_of_2(problem.K, 64), 2 if pass_ == "backward" else 1
    programs = ways * problem.sequences * problem.heads * cdiv(problem.V, 128)
    if problem.by_channel:
        values, fused, slots = 64, False, (2, 2)
    elif problem.V > 64 and fills_the_chip(programs, gpu):
        values, fused, slots = 128, True, (3, 1)
    else:
        values, fused, slots = 64, False, (2, 4) if pass_ == "backward" else (3, 2)
    # A program keeps its pipeline full from one sequence to the next, so it should take several.
    # But a few rounds of programs let the GPU even out their lengths.
    lanes = cdiv(4 * gpu.multiprocessors, problem.heads * cdiv(problem.V, values))
    return Pipelined(keys, values, fused, *slots, min(lanes, problem.sequences))


def _chunked(problem: Problem, gpu: Gpu) -> Chunked:
    keys = power_of_2(problem.K, 64)
    part = 32 if problem.by_channel else keys
    heads = 1 if problem.by_channel or problem.group % 2 else 2
    if problem.dtype == torch.float32:
        warps = 4 if keys == 64 else 8  # each float32 operand takes the registers of two
        scan = Tiles(32 if keys <= 128 else 16, keys, warps)
        gradients = Tiles(scan.values, part, warps)
        # On nearly parallel keys, the terms of a longer chunk cancel past float32's bound.
        return Chunked(16, 1, Tiles(0, part, warps), scan, scan, gradients, problem.sequences)
    prepare = Tiles(0, 64, 4, 3) if problem.by_channel else Tiles(0, keys, 4)
    # For chunks of 64, older GPUs lack the shared memory, and newer ones the tensor memory.
    if keys > 128 or gpu.capability != 90:
        scan = Tiles(32 if keys > 128 else 64, keys, 4, 2)
        return Chunked(32, heads, prepare, scan, scan, Tiles(32, part, 4, 2), problem.sequences)
    states = Tiles(64, keys, 4, 3 if not problem.by_channel else 2)
    outputs = states
    # Two warpgroups share their loads, but halve the number of programs.
    programs = problem.sequences * problem.heads * cdiv(problem.V, 64)
    if problem.V % 128 == 0 and programs > gpu.multiprocessors:
        outputs = Tiles(128, keys, 8, states.stages)
    return Chunked(64, heads, prepare, outputs, states, Tiles(64, part, 4, 2), problem.sequences)
