"""Which backend `backend="auto"` takes for each operation on this machine, and why."""

from collections.abc import Iterator

import torch

from mixkern._core.backends import missing_kernels
from mixkern.ops.attention.op import MAX_DIM
from mixkern.ops.conv.api import MAX_WIDTH
from mixkern.ops.indexer import api as indexer
from mixkern.ops.moe.op import MAX_GROUPS
from mixkern.ops.norm.api import MAX_GROUP
from mixkern.ops.sparse_attention import api as sparse
from mixkern.ops.ssd.op import MAX_STATE

# The operations that have kernels, with the sizes that those take.
KERNELS = {
    **dict.fromkeys(
        ["attention", "attention_varlen", "attention_paged"], f"head sizes up to {MAX_DIM}"
    ),
    "append_paged": "",
    "ssd": f"N up to {MAX_STATE}",
    "ssd_step": "",
    **dict.fromkeys(["causal_conv1d", "causal_conv1d_step"], f"up to {MAX_WIDTH} taps"),
    "gated_rms_norm": f"groups up to {MAX_GROUP} wide",
    **dict.fromkeys(
        ["indexer_scores", "indexer_topk", "indexer_loss"], f"D up to {indexer.MAX_DIM}"
    ),
    "select_topk": "",
    "sparse_attention": f"D up to {sparse.MAX_DIM}",
    "quantizers": "",
    **dict.fromkeys(["grouped_matmul", "moe_experts"], f"up to {MAX_GROUPS} groups"),
}
PLAIN = ["softmax_with_sink", "grouped_output_lora"]


def lines() -> Iterator[str]:
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    for gpu in gpus:
        yield f"{gpu}, {torch.cuda.get_device_name(gpu)}:"
        yield from _operations(missing_kernels(gpu))
    if gpus:
        yield "Tensors in float64, on another device or past those sizes take the torch backend."
    else:
        yield "Every device:"
        yield from _operations("PyTorch finds no CUDA GPU")


def _operations(missing: str | None) -> Iterator[str]:
    for name, sizes in KERNELS.items():
        why = missing or ("GPU kernels" + f", for {sizes}" * bool(sizes))
        yield f"  {name:21}{'torch' if missing else 'triton':8}{why}"
    for name in PLAIN:
        yield f"  {name:21}{'torch':8}it is plain PyTorch everywhere"
