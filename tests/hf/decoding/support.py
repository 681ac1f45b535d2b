"""A stand-in for CUDA graphs on the CPU, and the comparison with a stock model's `generate`."""

import contextlib
import logging

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mixkern.hf.decoding import graphs
from tests.hf import tiny
from tests.support import DEVICE


class Recording(TorchDispatchMode):
    """As in a graph, a replay runs no Python, keeps every number, and knows tensors by address."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        names = [x.name for x in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for x in op._schema.arguments:
            if x.alias_info and x.alias_info.is_write and given.get(x.name) is not None:
                self.before.append((given[x.name], given[x.name].clone()))
        results = op(*args, **kwargs)
        assert not any(isinstance(x, (bool, int, float)) for x in tree_leaves(results)), op
        self.calls.append((op, tree_map(self.note, (args, kwargs)), tree_leaves(results)))
        self.made.update({id(x): x for x in tree_leaves(results)})
        return results

    def note(self, x):
        is_outside = isinstance(x, torch.Tensor) and id(x) not in self.made
        return x.detach() if is_outside else x

    def undo(self):
        for x, value in reversed(self.before):
            x.copy_(value)

    def replay(self):
        now = {}
        with torch.autocast("cpu", enabled=False):
            for op, given, results in self.calls:
                args, kwargs = tree_map(lambda x: now.get(id(x), x), given)
                for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                    if old is not None:
                        assert old.shape == new.shape, op
                        now[id(old)] = new


class Recorder:
    idle_bytes = 1 << 30

    def capture(self, run):
        with Recording() as recording:
            run()
        recording.undo()
        return recording.replay


def use_recordings(monkeypatch):
    if DEVICE == "cpu":
        recorder = Recorder()
        monkeypatch.setattr(graphs, "capturer_for", lambda _: recorder)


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


def in_full(model, **options):
    settings = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    return model.generate(**settings | options)


def check_served(model, stock, lengths=(17, 9, 2), steps=6, **options):
    """A graph serves every step, and gives the logits of each row alone, unpadded and uncached."""
    with logged() as log:
        tiny.check_generation(model, stock, lengths, steps, **options)
    assert (log.served, log.reasons) == (steps - 1, [])
    return log
