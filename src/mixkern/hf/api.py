"""`patch` and `unpatch`."""

from torch import nn

from mixkern.hf.report import PatchReport, Replaced


def patch(model: nn.Module) -> PatchReport:
    """Make a transformers causal decoder, or a module that wraps one, run on mixkern, in place.

    Only this instance changes: it gets its own copy of its config, and keeps its parameters and
    `state_dict` keys. Patching twice is harmless. Returns a report to print.

    Raises ValueError, with the model untouched, for an architecture that mixkern cannot get right.
    """
    _check(model)
    from mixkern.hf import architectures, install

    name, layers = type(model).__name__, install.plan(model)
    if reason := architectures.refusal(model, replaceable=bool(layers)):
        raise ValueError(f"mixkern cannot patch {name}: {reason}")
    install.install(model)
    replaced = [Replaced(path, type(x).__name__, adapter.OPERATION) for path, x, adapter in layers]
    return PatchReport(name, tuple(replaced))


def unpatch(model: nn.Module) -> None:
    """Give a model back the layers that it had before `patch`. Others are left as they are."""
    _check(model)
    from mixkern.hf import install

    install.remove(model)


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}; it needs to be a transformers model"
        )
