"""Block FP8: `X.weight` in E4M3, and `X.weight_scale_inv` with a scale for each 128 × 128."""

from typing import Any

from transformers import PreTrainedModel

from mixkern.hf.adapters import experts
from mixkern.hf.checkpoints.files import Stored, needed
from mixkern.hf.checkpoints.weights import BLOCK, E4M3, UNQUANTIZED, Packable, Weight, extras_of


def check_config(settings: dict[str, Any], model: PreTrainedModel, keep: bool) -> None:
    block = settings.get("weight_block_size")
    if list(block or ()) != [BLOCK, BLOCK]:
        raise ValueError(f"weight_block_size is {block}; mixkern needs [{BLOCK}, {BLOCK}]")
    if settings.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):  # the second is MiniMax's
        raise ValueError(f"its FP8 format is {settings['fmt']}; mixkern needs e4m3")
    for path, layer in model.named_modules():
        if not (keep and experts.replaces(layer)):
            continue
        if layer.is_transposed:
            raise ValueError(f"mixkern cannot keep {path} in FP8: its matrices are transposed")
        # The gate's last block would hold the first rows of the up matrix.
        if layer.has_gate and (width := layer.down_proj.shape[-1]) % BLOCK:
            raise ValueError(f"the experts' width is {width}; FP8 needs a multiple of {BLOCK}")


def join(settings: dict[str, Any], tensors: dict[str, Stored]) -> list[Weight]:
    short = any(name.endswith(".scale") and f"{name[:-5]}weight" in tensors for name in tensors)
    weights: list[Weight] = []
    for name, data in tensors.items():
        key = f"{name}_scale_inv"
        if (
            short
            and key not in tensors
            and name.endswith(".weight")
            and data.dtype not in UNQUANTIZED
        ):
            key = name.removesuffix("weight") + "scale"  # DeepSeek-V4's name
        if key in tensors or data.dtype == E4M3:
            extras = extras_of(tensors, name) if name.endswith(".weight") else ()
            weights.append(Packable(name, data, "block_fp8", needed(tensors, key), extras=extras))
    return weights
