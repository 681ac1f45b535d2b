"""Check that the kernels compile, fit in shared memory and avoid a ptxas fault, with no GPU.

Each family lists calls in tests/ops/<family>/builds.py, as (label, function) pairs: `once()`
reaches each kernel on sm_90, and `every()` reaches every shipped configuration.
"""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("ops/*/builds.py"))


def calls(family, everything):
    module = importlib.import_module(f"tests.ops.{family}.builds")
    return list(module.every() if everything else module.once())


def kernels_of(family):
    """By convention a kernel's name ends in `_kernel`, and a device function's does not."""
    import triton

    package = importlib.import_module(f"mixkern.ops.{family}.kernels")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if isinstance(value, triton.JITFunction) and name.endswith("_kernel"):
                yield f"{value.fn.__module__}.{name}"


def build(family, everything, index, capability):
    """Compile one call. Returns the names of its kernels, and whether all of them are sound."""
    from tests.no_gpu import GPUS, compiling_for

    label, call = calls(family, everything)[index]
    try:
        with compiling_for(capability) as builds:
            call()
    except Exception:  # Triton's errors do not survive pickling
        print(f"sm_{capability} {label}: FAILED: {traceback.format_exc()}", flush=True)
        return set(), False
    sound = True
    for one in builds:
        faults = ": FAILED to fit" * (one.shared_bytes > GPUS[capability].shared_bytes)
        faults += ": FAILED, see tests/ptxas_fault.py" * one.miscompiled
        faults += ": FAILED, a tile overlaps a barrier" * one.buries_a_barrier
        print(f"sm_{capability} {label}: {one}{faults}", flush=True)
        sound &= not faults
    return {b.name for b in builds}, sound


def use_the_compiler():
    """Call it before Triton is imported, which is when it chooses between its two modes."""
    os.environ["TRITON_INTERPRET"] = "0"


def check(families, everything=False, capabilities=(90,), each=map):
    """Whether every call builds, and every kernel is reached. `each` may be a pool's `map`."""
    jobs = [
        (family, everything, index, capability)
        for family in families
        for index in range(len(calls(family, everything)))
        for capability in capabilities
    ]
    names, passed = zip(*each(build, *zip(*jobs, strict=True)), strict=True)
    shipped = {name for family in families for name in kernels_of(family)}
    missed = shipped.difference(*names) if 90 in capabilities else set()
    for name in sorted(missed):
        print(f"FAILED: no call reaches {name}")
    print(f"{sum(passed)} of {len(passed)} calls built", flush=True)
    return all(passed) and not missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--all", action="store_true", help="every configuration, for every GPU")
    parser.add_argument("--sm", type=int, nargs="+", help="only these, such as 89 90")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    use_the_compiler()
    capabilities = args.sm or ((80, 89, 90, 100) if args.all else (90,))
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        sys.exit(not check(args.families, args.all, capabilities, pool.map))


if __name__ == "__main__":
    main()
