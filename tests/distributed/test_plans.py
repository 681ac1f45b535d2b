"""transformers' own tensor- and expert-parallel plans, which need the world to themselves."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import mixkern.hf
from tests.hf import rows, tiny

pytestmark = pytest.mark.skipif(
    not hasattr(DistributedConfig, "ep_plan"), reason="this transformers has other plans"
)
PLANS = {"tensor": dict(tp_size=2), "expert": dict(tp_size=2, ep_size=2, tp_plan={})}


def compare(folder, plan, by_name):
    options = dict(experts_implementation="eager", attn_implementation="eager")
    stock = AutoModelForCausalLM.from_pretrained(folder, **options)
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        distributed_config=DistributedConfig(**PLANS[plan]),
        attn_implementation="mixkern" if by_name else "eager",
    )
    assert all(entry.layer == "DeepseekV4MLP" for entry in mixkern.patch(model).left)
    torch.manual_seed(0)
    drawn = rows.draw(0)
    out = model.train()(**drawn.marked_by("position_ids")).logits[drawn.real]
    expected = rows.alone(stock, drawn)
    tiny.assert_close(out, expected)
    seed = torch.randn_like(expected)
    out.backward(seed)
    expected.backward(seed)
    sharded = 0
    for name, theirs in stock.named_parameters():
        if theirs.grad is not None:
            ours = model.get_parameter(name).grad
            sharded += hasattr(ours, "full_tensor")
            tiny.assert_close(getattr(ours, "full_tensor", ours.clone)(), theirs.grad, name)
    assert sharded


@pytest.mark.parametrize("by_name", [False, True], ids=["patched", "by name"])
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        *((name, "tensor") for name in ("llama", "qwen3", "bamba", "deepseek_v4")),
        *((name, "expert") for name in ("gpt_oss", "granitemoehybrid", "deepseek_v32")),
    ],
)
def test_logits_and_gradients(on_both, name, plan, by_name, tmp_path):
    tiny.build(name).save_pretrained(tmp_path)
    on_both(compare, tmp_path, plan, by_name)


def test_splitting_sparse_attentions_heads_is_refused(on_both, tmp_path):
    tiny.build("deepseek_v32").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tensor-parallel plan that splits"):
        on_both(compare, tmp_path, "tensor", False)
