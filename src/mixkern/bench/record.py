"""A run as JSON: the machine, the versions and the rows."""

import datetime
import json
import math
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mixkern._versions.packages import installed
from mixkern.bench import output
from mixkern.bench.case import Setup
from mixkern.bench.first_call import FirstCall
from mixkern.bench.run import Result, Row

PACKAGES = (
    *("mixkern", "torch", "triton", "transformers"),
    *("mamba-ssm", "causal-conv1d", "flash-attn", "torchao", "liger-kernel", "peft"),
)


def environment(setup: Setup) -> dict[str, Any]:
    hardware: dict[str, Any] = {
        "platform": platform.platform(),
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    versions = {"python": platform.python_version()} | {name: installed(name) for name in PACKAGES}
    if setup.gpu:
        gpu = torch.cuda.get_device_properties(setup.device)
        hardware |= {
            "gpu": gpu.name,
            "capability": f"sm_{gpu.major}{gpu.minor}",
            "multiprocessors": gpu.multi_processor_count,
            "gpu_mib": gpu.total_memory >> 20,
        }
        versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "hardware": hardware,
        "versions": versions,
        "backend": setup.backend,
        "dtype": str(setup.dtype).removeprefix("torch."),
        "reduced": setup.reduced,
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def write(path: Path, about: dict[str, Any], rows: Sequence[Row | FirstCall]) -> None:
    records = [fields(row) if isinstance(row, Row) else row._asdict() for row in rows]
    text = json.dumps(about | {"rows": records}, indent=1, allow_nan=False)
    output.write(path, f"{text}\n".encode())


def fields(row: Row) -> dict[str, Any]:
    return {
        "case": row.case.name,
        "sizes": row.sizes,
        **_result(row.ours),
        "flops": row.flops,
        "bytes": row.bytes,
        "tokens": row.tokens,
        "speedup": row.speedup,
        "baseline": row.baseline and _peer(row.baseline),
        "peers": [_peer(peer) for peer in row.peers],
        "absent_peers": [peer.name for peer in row.peers if peer.skipped],
        "seconds": row.seconds,
    }


def _peer(peer: Result) -> dict[str, Any]:
    return {"name": peer.name, "less": peer.less, **_result(peer)}


def _result(result: Result) -> dict[str, Any]:
    # JSON has no infinity.
    errors = {
        name: {"error": value if math.isfinite(value) else None, "bound": bound}
        for name, value, bound in result.errors
    }
    return {
        "status": result.status,
        "failure": result.failure,
        "errors": errors,
        "ms": result.ms,
        "mib": result.mib,
    }
