"""Check, with no GPU, that a plan gives the CUDA driver what Triton's own launches gave it."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mixkern._core.cache import Entry
from mixkern._device import plans, recording
from tests.mock_cuda import cuda

_record = plans._record


@contextlib.contextmanager
def checking_replays():
    """Inside, each call of a planned launcher is recorded, replayed and compared."""

    def seen_once(*key):
        entry = Entry()
        entry.calls = 1
        return entry

    def record(launcher, args, tensors):
        return _compare(launcher, args)[0], None

    with (
        cuda().planning(),
        mock.patch.object(plans, "entry", seen_once),
        mock.patch.object(plans, "_record", record),
    ):
        yield


def check_replay(launcher, *args):
    _, plan = _compare(launcher, args)
    assert plan is not None, "not planned"


def _compare(launcher, args):
    """Record on one copy of the arguments, and replay on another if that gave a plan."""
    (args, inputs), (_, other_inputs) = _copy(args), _copy(args)
    buffers = []

    class Keeping(recording.Recording):
        def add_buffer(self, buffer):
            buffers.append(buffer)  # so that no two have the same address
            super().add_buffer(buffer)

    with mock.patch.object(plans, "Recording", Keeping):
        (results, plan), wanted = cuda().watch(_record, launcher, args, inputs)
    if plan is None:
        return results, None
    other_results, got = cuda().watch(plan, other_inputs)

    assert _layouts(other_results) == _layouts(results)
    pairs = zip(
        tree_leaves((inputs, results)), tree_leaves((other_inputs, other_results)), strict=True
    )
    moves = {x.data_ptr(): y.data_ptr() for x, y in pairs if x is not None}
    scratch = [buffer for buffer in buffers if buffer.data_ptr() not in moves]
    assert [launch[:2] for launch in got] == [launch[:2] for launch in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        for i, (new, old) in enumerate(zip(ours.parameters, theirs.parameters, strict=True)):
            expected = _moved(old, new, inputs + buffers, moves)
            assert new == expected, f"parameter {i} of {ours.kernel.name} differs in a replay"
    _check_scratch([(moves[x.data_ptr()], x.nbytes) for x in scratch if x.data_ptr() in moves])
    return results, plan


def _copy(args):
    """The same arguments at new addresses, and the tensors among them."""

    def clone(x):
        storage = x.untyped_storage().clone()
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    args, tensors = tree_map_only(torch.Tensor, clone, args), []
    plans._signature(args, tensors)
    return args, tensors


def _layouts(results):
    return tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), results)


def _moved(old, new, tensors, moves):
    """What a parameter must become. A plan may put scratch anywhere: its first use tells where."""
    address, now = (int.from_bytes(value[:8], "little") for value in (old, new))
    lead = _lead(old)
    for x in tensors:
        start = x.data_ptr()
        if start <= address + lead < x.untyped_storage().data_ptr() + x.untyped_storage().nbytes():
            offset = address - start
            return (moves.setdefault(start, now - offset) + offset).to_bytes(8, "little") + old[8:]
    return old


def _lead(parameter):
    """The bytes by which a ragged descriptor starts before its tensor; see mock_cuda.c's words."""
    if len(parameter) != 128 or parameter[17] != 5:
        return 0
    words = memoryview(parameter).cast("Q")
    # Other descriptors repeat a stride too, but only that one has an axis as long as its block.
    return words[4] * words[8] if words[8] == words[9] and words[4] == words[12] >> 32 else 0


def _check_scratch(spans):
    """The plan's scratch buffers are aligned, apart from each other, and inside its allocation."""
    if spans:
        room = cuda().allocations[0]
        free = room.data_ptr()
        for start, size in sorted(spans):
            assert start >= free and (start - room.data_ptr()) % recording.ALIGNMENT == 0
            free = start + size
        assert free <= room.data_ptr() + room.nbytes
