"""A stand-in for CUDA graphs on the CPU, and the comparison with a stock model's `generate`."""

import contextlib
import copy
import logging
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import mixkern
from mixkern.hf.adapters.plain import postponer
from mixkern.hf.decoding import graphs
from mixkern.hf.decoding.step import Step
from mixkern.ops.moe import api as moe_api
from tests.hf import tiny
from tests.support import DEVICE


class Made:
    """The place of a recorded call's result."""

    value = None


class Address:
    """Memory that a recording uses, and does not keep alive."""

    def __init__(self, x):
        self.storage, self.dtype = weakref.ref(x.untyped_storage()), x.dtype
        self.layout = x.storage_offset(), x.shape, x.stride()

    @property
    def value(self):
        assert self.storage() is not None, "a graph would use memory that has been freed"
        return torch.zeros(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Recording(TorchDispatchMode):
    """As in a graph, a replay runs no Python, keeps every number, and knows tensors by address."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.promote_types.default:
            return op(*args)
        if op is torch.ops.aten.lift_fresh.default:  # a number, which a kernel's launch would keep
            self.calls.append((op, ([args[0].clone()], {}), [Made()]))
            self.made[id(args[0])] = args[0], self.calls[-1][2][0]
            return args[0]
        names = [x.name for x in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for x in op._schema.arguments:
            if x.alias_info and x.alias_info.is_write and given.get(x.name) is not None:
                self.before.append((given[x.name], given[x.name].clone()))
        results, noted = op(*args, **kwargs), tree_map(self.note, (args, kwargs))
        assert all(x is None or isinstance(x, torch.Tensor) for x in tree_leaves(results)), op
        places = [self.made.setdefault(id(x), (x, Made()))[1] for x in tree_leaves(results)]
        self.calls.append((op, noted, places))
        return results

    def note(self, x):
        if not isinstance(x, torch.Tensor):
            return x
        return self.made[id(x)][1] if id(x) in self.made else Address(x)

    def undo(self):
        for x, value in reversed(self.before):
            x.copy_(value)
        self.made = self.before = None

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for op, noted, places in self.calls:
                args, kwargs = tree_map(
                    lambda x: x.value if type(x) in (Made, Address) else x, noted
                )
                for place, x in zip(places, tree_leaves(op(*args, **kwargs)), strict=True):
                    place.value = x
        for _, _, places in self.calls:
            for place in places:
                place.value = None


class Recorder:
    idle_bytes = 1 << 30

    def capture(self, run):
        recording = Recording()
        try:
            with recording:
                run()
        finally:
            recording.undo()  # a capture runs nothing
        return graphs.Graph(recording.replay)


def use_recordings(monkeypatch):
    if DEVICE == "cpu":
        recorder = Recorder()
        monkeypatch.setattr(graphs, "capturer_for", lambda _: recorder)
        monkeypatch.setattr(moe_api, "_check_sizes", lambda *_: None)  # only the CPU reads them
        monkeypatch.setattr(Step, "run", _as_on_a_gpu(Step.run))


def _as_on_a_gpu(run):
    """The adapters' shortcuts for the CPU are off where there is a postponer, even an idle one."""

    def wrapped(step, model):
        token = postponer.set(lambda *_: None)
        try:
            run(step, model)
        finally:
            postponer.reset(token)

    return wrapped


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.served, self.captured, self.reasons = 0, [], []

    def emit(self, record):
        if "a graph served" in record.msg:
            self.served += record.args[0]
        elif "captured a graph" in record.msg:
            self.captured.append(record.args[0])
        elif "without a graph" in record.msg:
            self.reasons.append(str(record.args[0]))


@contextlib.contextmanager
def logged():
    logger, log = logging.getLogger("mixkern"), Log()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(log)
    try:
        yield log
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)


def prompt(lengths=(17, 9, 2)):
    ids, mask = tiny.batch("left", lengths)
    return dict(input_ids=ids, attention_mask=mask)


def pair(name, patch=None, **settings):
    """A patched model and its stock self."""
    stock = tiny.build(name, **settings)
    model = copy.deepcopy(stock)
    mixkern.patch(model, **patch or {})
    return model, stock


def served(call, *args, **kwargs):
    """The result of a call in which graphs, and only graphs, decode."""
    with logged() as log:
        result = call(*args, **kwargs)
    assert log.served and not log.reasons
    return result


def assert_same(out, expected):
    assert torch.equal(out.sequences, expected.sequences)
    tiny.assert_close(torch.stack(out.logits), torch.stack(expected.logits))


def in_full(model, **options):
    settings = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    return model.generate(**settings | options)


def check_served(model, stock, lengths=(17, 9, 2), steps=6, **options):
    """A graph serves every step, and gives the logits of each row alone, unpadded and uncached."""
    with logged() as log:
        tiny.check_generation(model, stock, lengths, steps, **options)
    assert (log.served, log.reasons) == (steps - 1, [])
    return log
