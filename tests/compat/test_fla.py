import inspect

import pytest
import torch
import torch.nn.functional as F

import mixkern
from mixkern.compat import fla as compat
from tests.ops.recurrent.cases import cut, offsets, rule_inputs
from tests.support import DEVICE, assert_accurate, randn

# As in flash-linear-attention 0.6.2.
STATES = "scale=None initial_state=None output_final_state=False use_qk_l2norm_in_kernel=False"
BETA = "use_beta_sigmoid_in_kernel=False allow_neg_eigval=False"
SIGNATURES = {
    "chunk_gated_delta_rule": f"q k v g beta {STATES} {BETA} state_v_first=False cu_seqlens=None "
    "cu_seqlens_cpu=None chunk_indices=None cp_context=None return_intermediate_states=False "
    "disable_recompute=False use_graph=False max_num_seqs=None kwargs",
    "chunk_kda": f"q k v g beta {STATES} use_gate_in_kernel=False {BETA} safe_gate=False "
    "lower_bound=None disable_recompute=False return_intermediate_states=False "
    "state_v_first=False cu_seqlens=None cu_seqlens_cpu=None cp_context=None use_graph=False "
    "max_num_seqs=None kwargs",
    "fused_recurrent_gated_delta_rule": f"q k v g=None gk=None gv=None beta=None {STATES} "
    f"use_gate_in_kernel=False A_log=None dt_bias=None {BETA} state_v_first=False cu_seqlens=None "
    "kwargs",
    "fused_recurrent_kda": f"q k v g beta A_log=None dt_bias=None {STATES} "
    f"use_gate_in_kernel=False {BETA} lower_bound=None state_v_first=False cu_seqlens=None kwargs",
}
GDN, KDA, RECURRENT_GDN, RECURRENT_KDA = SIGNATURES
EXACT = {"return_final_states": True, "backend": "reference"}
every_function = pytest.mark.parametrize("name", SIGNATURES)


def make(name, *sizes, **more):
    return rule_inputs(*sizes, channels="kda" in name, **more)


def call(name, inputs, **options):
    given = {key.replace("states", "state"): x for key, x in inputs.items()}
    return getattr(compat, name)(**given | {"output_final_state": True} | options)


def close(results, expected):
    for out, want in zip(results, expected, strict=True):
        assert_accurate(out, want, torch.float32)


@pytest.mark.parametrize("name", compat.__all__)
def test_signature(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    listed = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert " ".join(listed) == SIGNATURES[name]


@every_function
@pytest.mark.parametrize("T", [1, 70])
@pytest.mark.filterwarnings("ignore:transpose_state_layout")
@pytest.mark.parametrize("layout", [None, "state_v_first", "transpose_state_layout"])
def test_values_and_states_in_either_layout(name, T, layout):
    inputs, options = make(name, T=T), {"scale": 0.3, "use_qk_l2norm_in_kernel": True}
    o, final = mixkern.delta_rule(**inputs, scale=0.3, normalize_qk=True, **EXACT)
    if layout:
        inputs["initial_states"], final = inputs["initial_states"].mT.contiguous(), final.mT
        options[layout] = True
    before = inputs["initial_states"].clone()
    results = call(name, inputs, **options)
    close(results, (o, final))
    assert results[1].is_contiguous() and torch.equal(inputs["initial_states"], before)
    alone, nothing = call(name, inputs, **options, output_final_state=False)
    assert torch.equal(alone, results[0]) and nothing is None


@every_function
def test_packed_sequences(name):
    inputs = make(name, 1, sequences=3) | {"cu_seqlens": offsets(5, 0, 65, dtype=torch.int64)}
    close(call(name, inputs), mixkern.delta_rule(**inputs, **EXACT))


@pytest.mark.parametrize("T", [1, 9])
@pytest.mark.parametrize(
    ("name", "bound"), [*((name, None) for name in SIGNATURES), (KDA, -5.0), (RECURRENT_KDA, -5.0)]
)
def test_the_gates_activations_and_their_gradients(name, bound, T):
    inputs = make(name, T=T)
    shape = inputs["g"].shape
    raw = {"g": randn(*shape), "beta": randn(*shape[:3]), "A_log": randn(2)}
    raw["dt_bias"] = randn(shape[2:].numel())
    g, beta, A_log, dt_bias = leaves = [x.requires_grad_() for x in raw.values()]
    g, rate = g + dt_bias.view(shape[2:]), A_log.exp()[:, None] if "kda" in name else A_log.exp()
    g = bound / (1 + (-rate * g).exp()) if bound else -rate * g.exp().log1p()
    expected = mixkern.delta_rule(**inputs | {"g": g, "beta": 2 * beta.sigmoid()}, **EXACT)
    flags = dict.fromkeys(["use_gate_in_kernel", *BETA.replace("=False", "").split()], True)
    results = call(name, inputs | raw, **flags, **{"lower_bound": bound} if bound else {})
    close(results, expected)
    found = (torch.autograd.grad(o.sum() + s.sin().sum(), leaves) for o, s in (results, expected))
    for got, want in zip(*found, strict=True):
        assert_accurate(got, want, torch.float32, gradient=True)


def test_a_gate_without_parameters_and_parameters_without_the_flag():
    inputs = make(KDA, T=9)
    expected = mixkern.delta_rule(**inputs | {"g": -F.softplus(inputs["g"])}, **EXACT)
    close(call(KDA, inputs, use_gate_in_kernel=True), expected)
    close(call(KDA, inputs, use_gate_in_kernel=True, A_log=0 * randn(1, 1, 2, 1)), expected)
    unused = {"A_log": randn(2), "lower_bound": -5.0, "safe_gate": True, "head_first": False}
    close(call(KDA, inputs, **unused), mixkern.delta_rule(**inputs, **EXACT))


def test_the_recurrent_forms_defaults_and_second_gate():
    inputs, gk = make(GDN, T=9), make(KDA, T=9)["g"]
    plain = inputs | {"g": 0 * inputs["g"], "beta": torch.ones_like(inputs["beta"])}
    close(call(RECURRENT_GDN, inputs, g=None, beta=None), mixkern.delta_rule(**plain, **EXACT))
    both = inputs | {"g": inputs["g"][..., None] + gk}
    close(call(RECURRENT_GDN, inputs, gk=gk), mixkern.delta_rule(**both, **EXACT))


@pytest.mark.parametrize("name", [GDN, KDA])
@torch.no_grad()
def test_the_states_before_each_chunk(name):
    def after(inputs, start, stop, rows):
        some = cut(inputs, slice(start, stop)) | {"initial_states": inputs["initial_states"][rows]}
        return mixkern.delta_rule(**some, **EXACT)[1]

    inputs = make(name, T=130)
    *_, states = call(name, inputs, return_intermediate_states=True)
    close([states], [torch.stack([after(inputs, 0, stop, [0, 1]) for stop in (0, 64, 128)], 1)])

    inputs = make(name, 1, 100, sequences=3)
    chunks = [(0, 0, [0]), (0, 32, [0]), (64, 64, [2]), (64, 96, [2])]
    expected = torch.stack([after(inputs, *chunk) for chunk in chunks], 1)
    inputs |= {"initial_states": inputs["initial_states"].mT, "cu_seqlens": offsets(64, 0, 36)}
    options = {"return_intermediate_states": True, "chunk_size": 32, "state_v_first": True}
    close(call(name, inputs, **options)[2:], [expected.mT])


@every_function
@pytest.mark.parametrize("T", [1, 9])
def test_inputs_keep_their_own_dtypes_even_under_autocast(name, T):
    inputs = make(name, T=T)
    narrow = {"v": inputs["v"].bfloat16(), "initial_states": inputs["initial_states"].bfloat16()}
    with torch.autocast(DEVICE, torch.bfloat16):
        o, final = call(name, inputs | narrow)
    expected = mixkern.delta_rule(**inputs | {k: x.float() for k, x in narrow.items()}, **EXACT)
    assert o.dtype == (torch.float32 if name in (GDN, KDA) else torch.bfloat16)
    assert_accurate(o, expected[0], o.dtype)
    close([final], expected[1:])


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "T"), [(GDN, 9), (KDA, 9), (RECURRENT_GDN, 1), (RECURRENT_KDA, 1)]
)
def test_it_compiles_as_one_graph(name, T):
    inputs = make(name, T=T) | {"use_gate_in_kernel": True, "A_log": randn(2)}
    close(
        torch.compile(call, fullgraph=True, backend="aot_eager")(name, inputs), call(name, inputs)
    )


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (GDN, {"cp_context": object()}, ValueError, "mixkern.distributed.delta_rule"),
        (KDA, {"cp_context": object()}, ValueError, "mixkern.distributed.delta_rule"),
        (GDN, {"head_first": True}, TypeError, "head_first is given"),
        (RECURRENT_KDA, {"ssm_state_indices": offsets(1)}, TypeError, "ssm_state_indices is given"),
        (RECURRENT_GDN, {"gv": randn(2, 9, 2, 32)}, ValueError, "gv is given"),
        (RECURRENT_GDN, {"beta": randn(2, 9, 2, 32)}, ValueError, "beta has shape"),
        (RECURRENT_GDN, {"gk": randn(2, 9, 2)}, ValueError, "gk has shape"),
        (GDN, {"g": randn(2, 9, 2, 16)}, ValueError, "g has shape"),
        (KDA, {"g": randn(2, 9, 2)}, ValueError, "g has shape"),
        (GDN, {"use_gate_in_kernel": True}, ValueError, "A_log is None"),
        (RECURRENT_GDN, {"use_gate_in_kernel": True, "g": None}, ValueError, "g is None"),
        (KDA, {"use_gate_in_kernel": True, "dt_bias": randn(2)}, ValueError, "it needs 32"),
        (KDA, {"use_gate_in_kernel": True, "safe_gate": True}, ValueError, "lower_bound is None"),
        (KDA, {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        (GDN, {"initial_state": randn(16)}, ValueError, "initial_state has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_raises(name, change, error, message):
    with pytest.raises(error, match=message):
        call(name, make(name, T=9), **change)


@every_function
def test_the_layouts_old_name_warns_and_excludes_the_new(name):
    inputs = make(name, T=1) | {"initial_states": None}
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        call(name, inputs, transpose_state_layout=True)
    with pytest.raises(ValueError, match="transpose_state_layout"):
        call(name, inputs, transpose_state_layout=False, state_v_first=True)
