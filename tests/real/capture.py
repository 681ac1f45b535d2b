"""Make smollm2.safetensors: activations and weights of a trained model, for tests with no network.

python -m tests.real.capture
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURE = Path(__file__).with_name("smollm2.safetensors")
TOKENS, LAYERS = 256, (0, 17)
TEXT = """\
A river's delta is built from what the river can no longer carry. Where the current meets the sea
it slows, and the sand falls out first, then the silt, and last the clay. Each flood lays down a
new sheet, a few millimetres thick, and the channel climbs on its own deposits until it breaks
through a bank and finds a shorter way to the coast. The old mouth then sinks, and waves rework it
into a line of islands.

Suppose that a river brings 120 million tonnes a year, that 40% of it stays, and that the delta
covers 12,500 square kilometres. How fast does the land rise?

def rise(load, kept, area, density=1.5):
    volume = load * kept / density
    return 1000 * volume / (area * 1e6)

print(rise(120e6, 0.4, 12_500))  # 2.56 mm a year

That is less than the sea is rising in many places, so a dam upstream, which traps the sediment,
can decide whether the delta grows or drowns. Farmers on the lowest fields are the first to know.
"""


def download():
    """The model's folder. Raises OSError when it is neither cached nor within reach."""
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


@torch.no_grad()
def capture():
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    tensors = {}

    def record(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            for name, x in zip("qkv", (q, k, v), strict=True):
                tensors[f"{name}.{module.layer_idx}"] = x[0].transpose(0, 1)
        return AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)

    AttentionInterface.register("record", record)
    folder = download()
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="record"
    )
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    hidden = model(ids[:, :TOKENS], output_hidden_states=True).hidden_states

    layers = model.model.layers
    tensors["hidden"] = hidden[17][0, :48]  # the first token holds the model's huge outliers
    tensors["q_proj"] = layers[0].self_attn.q_proj.weight[:144]
    tensors["down_proj"] = layers[11].mlp.down_proj.weight[:48]
    tensors["embedding"] = model.model.embed_tokens.weight[:80]
    tensors = {name: x.bfloat16().contiguous() for name, x in tensors.items()}
    save_file(tensors, FIXTURE, {"source": MODEL, "license": "Apache-2.0"})


if __name__ == "__main__":
    capture()
