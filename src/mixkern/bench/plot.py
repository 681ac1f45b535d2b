"""A run as a chart: each case's speed against its fastest peer."""

import io
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from mixkern.bench import output
from mixkern.bench.report import label

FASTER, SLOWER = "#0072b2", "#d55e00"  # told apart with any colour vision


def draw(path: Path, about: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> None:
    """`rows` are a record's. Cases without a peer, or with a wrong result, are left out."""
    shown = [row for row in rows if row["speedup"]]
    figure = Figure(figsize=(9, 1.3 + 0.25 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(shown):
        speedup = row["speedup"]
        peer = min((peer for peer in row["peers"] if peer["ms"]), key=itemgetter("ms"))
        axes.barh(place, speedup - 1, left=1, color=FASTER if speedup >= 1 else SLOWER)
        text = f"{speedup:.3g}× {label(peer['name'], peer['less'])}"
        axes.annotate(
            text, (max(speedup, 1), place), (4, 0), textcoords="offset points", va="center", size=8
        )
    axes.set_xscale("log", base=2)
    speedups = [1.0, *(row["speedup"] for row in shown)]
    axes.set_xlim(min(speedups) / 1.2, max(speedups) * 2)
    axes.xaxis.set_major_formatter(FormatStrFormatter("%.3g×"))
    axes.set_xlabel("The fastest peer's time over mixkern's")
    axes.set_yticks(range(len(shown)), [row["case"] for row in shown])
    axes.set_ylim(max(len(shown), 1) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    hardware = about["hardware"]
    axes.set_title(hardware.get("gpu", f"Smaller shapes on {hardware['cpu']}"), loc="left")
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:] or "png")
    output.write(path, image.getvalue())
