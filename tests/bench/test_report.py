import io

from rich.console import Console

from mixkern.bench.case import Error
from mixkern.bench.cases import CASES
from mixkern.bench.report import show_rows
from mixkern.bench.run import Result, Row


def test_the_widest_table_fits_80_columns_in_ascii():
    errors = [Error("output", 1e-3, 6e-3), Error("gradient of x", 2.5e-3, 2e-2)]
    peers = [Result("SDPA flash", "no softcap", ms=1.6, mib=1234.0)]
    rows = [
        Row(CASES["ssd-2.7b+bwd"], {}, Result("", None, errors, 4.0, 1400.0), bytes=8 * 10**9),
        Row(CASES["attn-window"], {}, Result("", None, errors, 0.08, 64.0), 10**11, peers=peers),
    ]
    rows[1].baseline = Result("copy", ms=0.1, mib=0.0)
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show_rows(Console(file=file, width=80, markup=False), rows)
    file.seek(0)
    lines = [" ".join(line.replace("|", " ").split()) for line in file]
    assert lines[2:6] == [
        "ssd-2.7b+bwd 2.5e-03 4.00 2000 GB/s 1400",
        "attn-window 2.5e-03 0.0800 1250 TFLOP/s 64 20.00x",
        "SDPA flash (no softcap) 1.60 62.5 TFLOP/s 1234",
        "[copy] 0.100 1000 TFLOP/s 0",
    ]
