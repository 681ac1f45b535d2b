import subprocess
import sys
from pathlib import Path

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, mixkern
assert "transformers" not in sys.modules
x = torch.randn(1, 8, 2, 16)
assert mixkern.attention(x, x, x, causal=True).isfinite().all()
assert mixkern.ssd(x, x[..., 0], -torch.ones(2), x, x).isfinite().all()
assert mixkern.select_topk(torch.tensor([[1.0, 3.0, 2.0]]), 2).tolist() == [[1, 2]]
assert mixkern.MXFP8Quantizer()(torch.ones(2, 32)).dequantize().eq(1).all()
try:
    mixkern.attention(x, x, x, backend="triton")
except ValueError as error:
    print(error)
"""


def run(program):
    source = Path(__file__).parents[1] / "src"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=source, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_neither_triton_nor_transformers():
    assert (
        run("import sys, mixkern; print({'triton', 'transformers'} & set(sys.modules))")
        == "set()\n"
    )


def test_it_works_without_triton():
    assert "Triton is not installed" in run(WITHOUT_TRITON)
