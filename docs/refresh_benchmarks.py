"""Put a run of `mixkern bench --json` into benchmarks.md and speed.svg.

Each of the page's tables is rewritten only from a record that has all of its cases.
"""

import json
from pathlib import Path

import typer

from mixkern.bench.cases import FAMILIES, MODELS, choose
from mixkern.bench.plot import draw
from mixkern.bench.report import figure, label, shape

DOCS = Path(__file__).parent
TABLES = {
    "training": choose(["train"]),
    "operations": choose(FAMILIES),
    "models": choose(name for name in MODELS if name not in ("train", "generation")),
    "generation": choose(["generation"]),
}
VERSIONS = {"torch": "PyTorch", "triton": "Triton", "transformers": "transformers"}


def machine(record):
    versions = ", ".join(f"{name} {record['versions'][key]}" for key, name in VERSIONS.items())
    hardware = record["hardware"]
    return f"{hardware['gpu']}, with {hardware['cpu_count']} CPU cores; {versions}."


def mebibytes(result):
    return "" if result["mib"] is None else f"{result['mib']:,.0f}"


def other(result, memory):
    name = label(result["name"], result["less"])
    if result["failure"]:
        return f"{name} " + ("out of memory" if "OutOfMemory" in result["failure"] else "failed")
    return f"{name} {figure(result['ms'])}" + f" in {mebibytes(result)} MiB" * memory


def line(case, row):
    memory = case in TABLES["training"] or case.name.endswith(("-train", "-32k"))
    others = [other(peer, memory) for peer in row["peers"] if peer["status"] != "skipped"]
    if row["baseline"]:
        others.append(f"[{other(row['baseline'], memory)}]")
    speedup = f"{row['speedup']:.2f}" if row["speedup"] else ""
    if speedup and float(speedup) < 1:
        speedup = f"**{speedup}**"
    cells = f"`{case.name}`", shape(case), figure(row["ms"]), mebibytes(row), "; ".join(others)
    return f"| {' | '.join(cells)} | {speedup} |"


def refresh(record_file: Path, docs: Path = DOCS):
    """Rewrite the tables and the chart from a run on a GPU in which every result was right."""
    record = json.loads(record_file.read_text("utf-8"))
    rows = {row["case"]: row for row in record["rows"]}
    if record["reduced"] or any(row.get("status") != "ok" for row in rows.values()):
        raise typer.BadParameter("it needs a run on a GPU in which every result was right")
    whole = [name for name, cases in TABLES.items() if all(case.name in rows for case in cases)]
    if not whole:
        raise typer.BadParameter("it needs every case of one of the page's tables")
    page = docs / "benchmarks.md"
    for name in whole:
        marker = f"<!-- {name} -->"
        if marker not in (text := page.read_text("utf-8")):  # its first figures
            text += f"\n## {name.capitalize()}\n\n{marker}{marker}\n"
        before, _, after = text.split(marker)
        head = "| Case | Shape | ms | MiB | Peers, ms | vs best |\n|---|---|--:|--:|---|--:|"
        table = [head, *(line(case, rows[case.name]) for case in TABLES[name])]
        parts = [before + marker, "", machine(record), "", *table, "", marker + after]
        page.write_text("\n".join(parts), "utf-8")
    if "operations" in whole:
        draw(docs / "speed.svg", record, [rows[case.name] for case in TABLES["operations"]])
    typer.echo(f"Refreshed: {', '.join(whole)}.")


if __name__ == "__main__":
    typer.run(refresh)
