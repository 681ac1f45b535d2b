"""How sparse attention grows with the context: `python -m mixkern.bench.scaling FOLDER`.

The pipeline is an FP8 indexer, its top-k, and attention to the chosen rows. Dense attention is the
same attention kernel over every earlier row, since PyTorch's fused kernels stop short of D = 512.
"""

import json
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor

import mixkern
from mixkern.bench import output, record
from mixkern.bench.case import Call, Setup
from mixkern.bench.measure import peak_bytes

FULL = {"tokens": 4096, "heads": 64, "dim": 512, "index_dim": 128, "topk": 2048}
FULL_CONTEXTS = [1 << n for n in range(13, 21)]
SMALL = {"tokens": 32, "heads": 8, "dim": 64, "index_dim": 32, "topk": 128}
SMALL_CONTEXTS = [1 << n for n in range(10, 14)]


class Point(NamedTuple):
    context: int
    sparse_ms: float
    sparse_mib: float
    dense_ms: float
    dense_mib: float


def measure(
    setup: Setup, context: int, tokens: int, heads: int, dim: int, index_dim: int, topk: int
) -> Point:
    q, kv = setup.randn(tokens, heads, dim), setup.randn(context, dim)
    index_q = setup.randn(tokens, heads, index_dim).to(torch.float8_e4m3fn)
    index_k = setup.randn(context, index_dim).to(torch.float8_e4m3fn)
    weights, k_scale = setup.randn(tokens, heads), setup.randn(context).float().exp()
    end = torch.arange(context - tokens, context, device=setup.device) + 1
    causal = torch.stack([torch.zeros_like(end), end], 1)[:, None]

    def sparse() -> Tensor | tuple[Tensor, ...]:
        chosen = mixkern.indexer_topk(
            index_q, index_k, weights, topk, end=end, k_scale=k_scale, backend=setup.backend
        )
        return mixkern.sparse_attention(q, kv, chosen, backend=setup.backend)

    def dense() -> Tensor | tuple[Tensor, ...]:
        return mixkern.sparse_attention(q, kv, ranges=causal, backend=setup.backend)

    return Point(context, *_cost(sparse, setup), *_cost(dense, setup))


def _cost(call: Call, setup: Setup) -> tuple[float, float]:
    """Milliseconds and MiB. A call takes up to a second, so it is the better of just two."""
    mib = peak_bytes(call, setup) / 2**20  # also compiles
    wait, times = torch.cuda.synchronize if setup.gpu else torch.cpu.synchronize, []
    for _ in range(2):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return round(min(times) * 1e3, 2), round(mib, 1)


def markdown(points: list[Point]) -> str:
    """A table and a Mermaid chart."""
    labels = [f"{point.context >> 10}K" for point in points]
    rows = [" | ".join([a, *map(str, p[1:])]) for a, p in zip(labels, points, strict=True)]
    lines = [
        "| Context | Sparse, ms | Sparse, peak MiB | Dense, ms | Dense, peak MiB |",
        "|---|---|---|---|---|",
        *(f"| {row} |" for row in rows),
        "",
        "```mermaid",
        "xychart-beta",
        '    title "Dense attention (line) and the sparse pipeline (columns)"',
        f'    x-axis "Context" {json.dumps(labels)}',
        '    y-axis "Milliseconds"',
        f"    bar {[point.sparse_ms for point in points]}",
        f"    line {[point.dense_ms for point in points]}",
        "```",
    ]
    return "\n".join(lines) + "\n"


def main(
    folder: Annotated[Path, typer.Argument(file_okay=False, help="Where to write the results.")],
) -> None:
    """Time sparse and dense attention at growing contexts. Writes scaling.json and scaling.md."""
    folder.mkdir(parents=True, exist_ok=True)
    setup = Setup.here()
    sizes, contexts = (FULL, FULL_CONTEXTS) if setup.gpu else (SMALL, SMALL_CONTEXTS)
    if setup.reduced:
        typer.echo(f"Small shapes on the torch backend: {setup.reduced}.")
    torch.manual_seed(0)
    points = [measure(setup, context, **sizes) for context in contexts]
    data = record.environment(setup) | {"sizes": sizes, "points": [p._asdict() for p in points]}
    output.write(folder / "scaling.json", f"{json.dumps(data, indent=1)}\n".encode())
    output.write(folder / "scaling.md", markdown(points).encode())
    typer.echo(markdown(points))


if __name__ == "__main__":
    typer.run(main)
