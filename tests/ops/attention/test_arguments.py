import pytest
import torch

from mixkern import attention

Q, KV = torch.zeros(2, 5, 4, 8), torch.zeros(2, 7, 2, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q is of type list"),
        ({"q": Q[0]}, ValueError, "q has shape"),
        ({"q": Q.long()}, TypeError, "q has dtype"),
        ({"q": Q[:, :, :3]}, ValueError, "k has 2 heads.*divides q's 3"),
        ({"k": KV.half()}, TypeError, "k has dtype torch.float16"),
        ({"k": KV[..., :4]}, ValueError, "k has shape.*D=8"),
        ({"v": KV[:, :6]}, ValueError, "v has shape.*Tk=7"),
        ({"v": KV[..., :0]}, ValueError, "head sizes 8 and 0"),
        ({"v": KV.to("meta")}, ValueError, "v is on meta"),
        ({"sinks": torch.zeros(2)}, ValueError, "sinks has shape.*Hq=4"),
        ({"bias": torch.zeros(7, 5)}, ValueError, "bias has shape.*broadcast"),
        ({"bias": torch.zeros(1, 1, 1, 1, 1)}, ValueError, "bias has shape.*broadcast"),
        ({"bias": torch.ones(5, 7, dtype=torch.bool)}, TypeError, "bias has dtype"),
        ({"causal": 1}, TypeError, "causal is 1"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 2.0}, TypeError, "window is 2.0"),
        ({"window": (1, -2)}, ValueError, "window is -2"),
        ({"window": (1, 2, 3)}, ValueError, r"window is \(1, 2, 3\)"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": -1e-50}, ValueError, "scale is -1e-50"),
        ({"softcap": 1e-50}, ValueError, "softcap is 1e-50"),
        ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
        ({"dropout": 1}, ValueError, "dropout is 1.0.*under 1"),
        ({"dropout": float("nan")}, ValueError, "dropout is nan"),
        ({"dropout": False}, TypeError, "dropout is False"),
        ({"kv_start": 1.5}, TypeError, "kv_start is 1.5"),
        ({"kv_end": torch.zeros(2)}, TypeError, "kv_end has dtype"),
        ({"q_offset": torch.zeros(3).long()}, ValueError, "q_offset has shape.*B=2"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        attention(**{"q": Q, "k": KV, "v": KV} | change)
