"""Random shapes, strides, dtypes and options. `pytest tests/test_sweep.py --sweep 300` runs 300.

A case depends only on its number. On a GPU nearly every one compiles new kernels, so a plain run
takes only a few, on the torch backend.
"""

import random
from unittest import mock

import torch

import mixkern
from mixkern._core.accuracy import DELTA_RULE_BOUND_16
from tests.ops.attention import cases as attention
from tests.ops.attention.paged import cases as paged_cases
from tests.ops.cross_entropy import cases as cross_entropy
from tests.ops.moe import cases as moe
from tests.ops.quant import cases as quant
from tests.ops.recurrent import cases as ssd
from tests.ops.sparse import inputs as sparse
from tests.support import check_against_reference, misaligned, randn, transposed

pytestmark = quant.quiet_numpy


class Draw(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def length(self, least=1):
        """Often next to a tile's edge."""
        return max(
            least, self.one(self.randint(0, 150), self.one(16, 64, 128) + self.one(-1, 0, 1))
        )

    def lengths(self):
        return [self.one(0, 1, self.length()) for _ in range(self.randint(0, 3))] + [self.length(8)]

    def dtype(self):
        return self.one(torch.float32, torch.bfloat16, torch.bfloat16, torch.float16)

    def some(self, **options):
        return {name: value for name, value in options.items() if self.one(True, False)}

    def strided(self, tensors):
        """Half the cases stay contiguous, since the fastest kernels need that."""
        layouts = self.one([torch.clone], [torch.clone, misaligned, transposed])
        return {
            name: self.choice(layouts)(x) if x.is_floating_point() else x
            for name, x in tensors.items()
        }

    def heads(self):
        Hkv, (D, Dv) = (
            self.one(1, 2),
            self.one((24, 40), (64, 64), (128, 128), (192, 128), (256, 256)),
        )
        return {"Hq": Hkv * self.one(1, 3, 8), "Hkv": Hkv, "D": D, "Dv": Dv, "dtype": self.dtype()}

    def rule(self):
        window = self.one(self.length(4), (self.length(4), self.one(-1, 0, 9)))
        return {"causal": self.one(True, False)} | self.some(window=window, softcap=3.0, scale=0.07)

    def packing(self):
        """The sizes of a layer with a state, and the arguments that cut it."""
        lengths = self.lengths()
        return self.one(
            ({"b": self.one(1, 2), "T": self.length(8)}, {}),
            ({"b": 2, "T": sum(lengths)}, {"seq_idx": ssd.run_ids(lengths, lengths[::-1])}),
            (
                {"b": 1, "T": sum(lengths) + self.one(0, 5), "sequences": len(lengths)},
                {"cu_seqlens": ssd.offsets(*lengths)},
            ),
        )


def check_with_sums(function, tensors, backend, **options):
    """For calls with a parameter whose gradient is a cancelling sum over all the tokens."""
    dtype = next(iter(tensors.values())).dtype

    def plain(**call):
        with mock.patch.object(torch.Tensor, "double", lambda x: x.to(dtype)):
            return function(**call, backend="reference")

    check_against_reference(function, tensors, backend, plain=plain, **options)


def dense(draw, backend):
    B, Tq, Tk, heads = draw.one(1, 2), draw.length(), draw.length(16), draw.heads()
    tensors = attention.inputs(B, Tq, Tk, **heads)
    tensors |= draw.some(bias=randn(*draw.one((Tk,), (B, heads["Hq"], Tq, Tk), (Tq, Tk))))
    bounds = draw.some(kv_start=sparse.integers(-2, 5, B), kv_end=Tk - 3, q_offset=draw.one(0, 7))
    tensors, options = draw.strided(tensors), draw.rule() | bounds | draw.some(dropout=0.2)
    function = attention.seeded(mixkern.attention)
    check_with_sums(function, tensors, backend, return_lse=True, **options)


def varlen(draw, backend):
    queries = draw.lengths()
    keys = [n + draw.one(0, 0, 40) for n in queries]
    tensors = attention.packed(queries, keys, draw.one(0, 3), **draw.heads())
    tensors, options = draw.strided(tensors), draw.rule() | draw.some(dropout=0.2)
    function = attention.seeded(mixkern.attention_varlen)
    check_with_sums(function, tensors, backend, return_lse=True, **options)


def paged(draw, backend):
    counts = draw.lengths()
    lens, stored = [n + draw.length(4) for n in counts], draw.one(None, paged_cases.FP8)
    counts = draw.one(counts, 1, 3)
    call = paged_cases.paged(
        lens, counts, page=draw.one(1, 7, 16, 64), stored=stored, **draw.heads()
    )
    paged_cases.check(call | draw.strided({"q": call["q"]}), backend, **draw.rule())


def scan(draw, backend):
    (sizes, cuts), G = draw.packing(), draw.one(1, 2)
    sizes |= {"H": G * draw.one(2, 3), "P": draw.one(16, 24, 64), "N": draw.one(16, 40, 128)}
    tensors = ssd.scan_inputs(**sizes, G=G, dtype=draw.dtype(), extras=ssd.EVERY_OPTION)
    for name in draw.sample(ssd.EVERY_OPTION, draw.randint(0, 4)):
        del tensors[name]
    options = ssd.SOFT | draw.some(dt_limit=(0.02, 0.5), return_final_states=True)
    check_with_sums(mixkern.ssd, draw.strided(tensors) | cuts, backend, **options)


def convolution(draw, backend):
    (sizes, cuts), W = draw.packing(), draw.one(2, 3, 4, 8)
    tensors = ssd.conv_inputs(**sizes, C=draw.length(8), W=W, dtype=draw.dtype())
    for name in draw.some(bias=None, initial_states=None):
        del tensors[name]
    options = draw.some(activation="silu", return_final_states=True)
    check_against_reference(mixkern.causal_conv1d, draw.strided(tensors) | cuts, backend, **options)


def delta_rule(draw, backend):
    (sizes, cuts), Hk = draw.packing(), draw.one(1, 2)
    K, V = draw.one((16, 16), (24, 40), (64, 128), (96, 192), (128, 128), (128, 128), (256, 64))
    sizes |= {"Hk": Hk, "Hv": Hk * draw.one(1, 2, 3), "K": K, "V": V}
    tensors = ssd.rule_inputs(**sizes, dtype=draw.dtype(), channels=draw.one(True, False))
    for name in draw.some(initial_states=None):
        del tensors[name]
    tensors |= draw.some(**{name: tensors[name].to(tensors["v"].dtype) for name in ("g", "beta")})
    options = draw.some(normalize_qk=True, scale=0.3, return_final_states=True)
    check_against_reference(
        mixkern.delta_rule,
        draw.strided(tensors) | cuts,
        backend,
        bound_16=DELTA_RULE_BOUND_16,
        **options,
    )


def norm(draw, backend):
    size, dtype = draw.length(8) * draw.one(1, 8), draw.dtype()
    shape = draw.one(1, 2), draw.length(), size * draw.one(1, 3)
    tensors = {"x": randn(*shape, dtype=dtype), "weight": randn(shape[2])}
    tensors |= draw.some(z=randn(*shape, dtype=dtype))
    options = draw.some(group_size=size, norm_before_gate=True, eps=0.1)
    check_against_reference(mixkern.gated_rms_norm, draw.strided(tensors), backend, **options)


def plain_norm(draw, backend):
    shape = draw.one(1, 2), draw.one(1, 3), draw.length(), draw.length(8) * draw.one(1, 8)
    tensors = {"x": randn(*shape, dtype=(dtype := draw.dtype()))}
    tensors |= draw.some(weight=randn(shape[3]), residual=randn(*shape, dtype=dtype))
    options = draw.some(offset=1.0, eps=0.1)
    check_against_reference(mixkern.rms_norm, draw.strided(tensors), backend, **options)


def rotation(draw, backend):
    b, T, D, dtype = draw.one(1, 2), draw.length(), draw.length(8), draw.dtype()
    tensors = {name: randn(b, T, draw.one(1, 3, 8), D, dtype=dtype) for name in "qk"}
    tensors |= draw.some(q_weight=randn(D), k_weight=randn(D))
    angles = randn(*draw.one((), (1,), (b,)), T, draw.one(D // 2, D // 4), dtype=draw.dtype())
    options = draw.strided({"cos": angles.cos(), "sin": angles.sin()})
    options |= draw.some(interleaved=True, offset=1.0, eps=0.1)
    check_against_reference(mixkern.rotary, draw.strided(tensors), backend, **options)


def gate(draw, backend):
    shape, dtype = (draw.one(1, 2), draw.length(), draw.length(8) * draw.one(1, 8)), draw.dtype()
    tensors = {name: randn(*shape, dtype=dtype) for name in ("gate", "up")}
    weight = {"weight": randn(24, shape[2], dtype=dtype) / 8}
    tensors |= draw.one({}, weight, weight | {"bias": randn(24)})
    activation = draw.one("silu", "gelu", "gelu_tanh")
    check_against_reference(mixkern.glu, draw.strided(tensors), backend, activation=activation)


def loss(draw, backend):
    sizes = {"D": draw.length(8), "V": draw.length(8) * draw.one(1, 37, 600)}
    extras = draw.some(bias=True, rank=draw.one(3, 16))
    tensors = cross_entropy.head(draw.randint(1, 20), **sizes, **extras, dtype=draw.dtype())
    options = draw.some(scale=0.6, softcap=4.0, label_smoothing=0.2)
    options["reduction"] = draw.one("mean", "sum", "none")
    check_against_reference(cross_entropy.loss, draw.strided(tensors), backend, **options)


def indexer(draw, backend):
    T, S, dtype = draw.randint(4, 20), draw.length(16), draw.dtype()
    tensors = draw.strided(sparse.indexer_inputs(T, S, draw.one(3, 64), draw.one(24, 128), dtype))
    if draw.one(True, False):
        tensors |= draw.some(**sparse.windows(T, S))
        check_against_reference(mixkern.indexer_scores, tensors, backend)
    else:
        indices = sparse.integers(-3, S + 3, T, draw.length(8))
        target = randn(*indices.shape).exp()
        check_against_reference(
            mixkern.indexer_loss, tensors, backend, indices=indices, target=target
        )


def topk(draw, backend):
    T, S, k = draw.randint(1, 9), draw.length() * draw.one(1, 40), draw.length() * draw.one(1, 9)
    scores = draw.one(torch.clone, torch.round)(randn(T, S, dtype=draw.dtype()))
    call = draw.strided({"scores": scores}) | draw.some(**sparse.windows(T, S))
    got, want = (mixkern.select_topk(**call, topk=k, backend=b) for b in (backend, "reference"))
    assert torch.equal(got, want)


def chosen_rows(draw, backend):
    D, v_dim = draw.one((40, 24), (64, 64), (512, 512), (576, 512))
    sizes = draw.randint(2, 6), draw.length(16), draw.one(5, 16, 64), D, draw.length(8)
    tensors = sparse.attention_inputs(*sizes, draw.dtype())
    tensors.pop(draw.one("indices", "ranges", "sinks", None), None)
    options = {"v_dim": v_dim} | draw.some(scale=0.03, return_lse=True)
    check_with_sums(mixkern.sparse_attention, draw.strided(tensors), backend, **options)


def quantize(draw, backend):
    dtype, width = draw.dtype(), 2 * draw.length()
    shapes = [(rows, draw.one(width, width, 2 * draw.length())) for rows in draw.lengths()]
    members = draw.strided(dict(enumerate(quant.varied(*shape, dtype) for shape in shapes)))
    quant.check_group(draw.one(*quant.RECIPES.values()), backend, list(members.values()))


def product(draw, backend):
    N, K = draw.length(8), draw.one(128, 256, 2 * draw.length(8))
    tensors = draw.strided(moe.product(draw.lengths(), N, K, draw.one(0, 3), draw.dtype()))
    for name in draw.some(bias=None):
        del tensors[name]
    quantized = {}
    if tensors["x"].dtype == torch.bfloat16 and draw.one(True, False):
        quantized["w"] = moe.group(tensors.pop("w"), draw.one(*moe.FORMATS))
    moe.check(tensors, backend, **quantized)


def experts(draw, backend):
    activation, dtype = draw.one("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2"), draw.dtype()
    sizes = (
        draw.length(8),
        draw.one(1, 2, 4),
        draw.one(3, 8),
        2 * draw.length(8),
        2 * draw.length(8),
    )
    tensors = draw.strided(moe.layer(*sizes, activation, dtype))
    for name in draw.some(b_up=None, b_down=None):
        del tensors[name]
    format = draw.one(None, draw.one(*moe.FORMATS)) if dtype == torch.bfloat16 else None
    moe.check_layer(tensors, backend, format, activation=activation)


KINDS = [dense, varlen, paged, scan, convolution, norm, plain_norm, rotation, gate]
KINDS += [indexer, topk, chosen_rows, quantize, product, experts, loss, delta_rule]


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("sweep")
    numbers = range(count or 2 * len(KINDS))
    metafunc.parametrize("number", numbers, ids=lambda n: f"{n}-{KINDS[n % len(KINDS)].__name__}")
    metafunc.parametrize("backend", ["torch", "triton"] if count else ["torch"])


def test_a_random_case(number, backend, monkeypatch):
    if backend == "triton" and number // len(KINDS) % 3:  # or no case is large enough for Gluon
        monkeypatch.setattr("mixkern.ops.attention.kernels.configs.HOPPER_LOGITS", 0)
    torch.manual_seed(number)
    KINDS[number % len(KINDS)](Draw(number), backend)
