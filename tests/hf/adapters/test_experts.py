"""Which experts are replaced, and what the report says of the others."""

import pytest

import mixkern
from tests.hf import tiny


@pytest.mark.parametrize("name", tiny.MODELS)
def test_no_layer_of_a_replaceable_kind_is_left(name):
    model = tiny.build(name)
    report = mixkern.patch(model)
    replaced = {entry.name for entry in report.replaced}
    for path, module in model.named_modules():
        if type(module).__name__.endswith(("Attention", "Mixer", "MambaLayer", "Experts")):
            assert path in replaced
    assert all(entry.layer.endswith("MLP") for entry in report.left)


def test_experts_with_another_activation_are_left_and_reported():
    model = tiny.build("mixtral", hidden_act="gelu", num_local_experts=4)
    stock, report = (
        tiny.build("mixtral", hidden_act="gelu", num_local_experts=4),
        mixkern.patch(model),
    )
    assert [entry.name for entry in report.left] == [
        f"model.layers.{i}.mlp.experts" for i in range(3)
    ]
    assert "3 x MixtralExperts left stock: its activation" in str(report)
    tiny.check_logits(model, stock, "left")
