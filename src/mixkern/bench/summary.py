"""What a sweep comes to: how its shapes compare with PyTorch, or else with each other."""

import math
import statistics
from collections.abc import Iterator, Sequence

from mixkern.bench.cases.sweep import Shape
from mixkern.bench.run import Row

BEHIND = 0.95  # closer to 1, a ratio is within the drift between two timings
COSTLY = 2


def lines(rows: Sequence[Row]) -> Iterator[str]:
    """Nothing, unless some rows are the sweep's. Wrong and failed ones count in no figure."""
    shapes = [row for row in rows if isinstance(row.case, Shape)]
    ratios = {row.case.name: row.speedup for row in shapes if row.speedup}
    if ratios:
        least = min(ratios, key=ratios.__getitem__)
        yield (
            f"PyTorch's best time over mixkern's, at {len(ratios)} shapes: "
            f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}, "
            f"least {ratios[least]:.2f} ({least})."
        )
        yield from _listing(f"Below {BEHIND}", {n: x for n, x in ratios.items() if x < BEHIND})
    costs = relative_costs(shapes)
    if costs:
        most = max(costs, key=costs.__getitem__)
        yield (
            f"Time for each unit of work over the neighbours' median, at {len(costs)} shapes "
            f"with no peer: most {costs[most]:.2f} ({most})."
        )
        yield from _listing(f"Over {COSTLY}", {n: x for n, x in costs.items() if x > COSTLY})
    if left := [row.case.name for row in shapes if row.case.name not in ratios | costs]:
        yield f"Compared with nothing: {', '.join(left)}."


def relative_costs(rows: Sequence[Row]) -> dict[str, float]:
    """A shape's neighbours are the others of its kind, with the same passes."""
    kinds: dict[tuple[str, bool], dict[str, float]] = {}
    for row in rows:
        if isinstance(case := row.case, Shape) and case.kind and row.ok and row.ours.ms:
            work = math.prod(row.sizes.get(axis, 1) for axis in case.unit)
            kind = kinds.setdefault((case.kind, case.name.endswith("+bwd")), {})
            kind[case.name] = row.ours.ms / work
    return {
        name: cost / statistics.median(x for other, x in kind.items() if other != name)
        for kind in kinds.values()
        if len(kind) > 1
        for name, cost in kind.items()
    }


def _listing(title: str, figures: dict[str, float]) -> Iterator[str]:
    yield f"{title}: {len(figures) or 'none'}."
    yield from (f"  {name} {figure:.3f}" for name, figure in figures.items())
