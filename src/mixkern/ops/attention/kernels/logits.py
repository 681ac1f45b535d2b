"""How attention's kernels turn scores into logits."""

from typing import NamedTuple

from mixkern.ops.attention.inputs import Rule


class Factors(NamedTuple):
    """A logit is gain × score or, with a soft cap, gain × tanh(tanh_scale × score)."""

    tanh_scale: float | None
    gain: float


def factors_of(rule: Rule, unit: float = 1.0) -> Factors:
    """A `unit` of log₂ e gives logits in base 2."""
    if rule.softcap:
        return Factors(rule.scale / rule.softcap, rule.softcap * unit)
    return Factors(None, rule.scale * unit)
