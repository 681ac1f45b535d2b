import pytest
import torch

from mixkern import sample
from mixkern.ops.sample.kernels import configs
from tests.support import BACKENDS, DEVICE, DTYPES, needs_triton, randn, replayed, transposed

BF16 = torch.bfloat16
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


def exponential(*shape):
    return torch.empty(shape).exponential_().to(DEVICE)


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The logits after transformers' warpers."""
    transformers = pytest.importorskip("transformers")
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or logits.shape[1]),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits)


def check_the_last_token_kept(logits, backend, **settings):
    """Noise near 0 makes a token win if it is kept: the last kept does, and no dropped one does."""
    (theirs,) = warped(logits[None].cpu().double(), **settings).isfinite()
    # Which of equal logits they keep is left to an unstable sort.
    kept = logits.cpu().argsort(stable=True).argsort() >= len(logits) - theirs.sum()
    assert torch.equal(*(logits.cpu()[mask].sort().values for mask in (kept, theirs)))
    last = logits.cpu().masked_fill(~kept, torch.inf).argmin()
    noise = torch.where(kept, 1, 1e-30).repeat(2, 1)
    noise[0, last] = 1e-15
    tokens = sample(logits.expand(2, -1), **settings, noise=noise.to(DEVICE), backend=backend)
    assert tokens.tolist() == [last, logits.cpu().masked_fill(~kept, -torch.inf).argmax()]


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_keeps_what_transformers_keeps(backend, dtype):
    settings = {"temperature": 1.5, "top_k": 300, "top_p": 0.9}
    check_the_last_token_kept(randn(2500, dtype=dtype) * 2 - 3, backend, **settings)


@every_backend
@pytest.mark.parametrize(
    "settings",
    [{"top_k": 1}, {"top_k": 37}, {"top_p": 0.0}, {"top_p": 0.6}, {"min_p": 0.3}, {}],
    ids=str,
)
def test_each_filter_alone_among_many_ties(backend, settings):
    check_the_last_token_kept((randn(2500) * 2).round().to(BF16) / 2, backend, **settings)


@needs_triton
def test_ties_across_the_steps_of_a_part(monkeypatch):
    monkeypatch.setattr(configs, "choose", lambda *_: configs.Tiles(128, 3, 2, 4))
    check_the_last_token_kept(torch.zeros(701, dtype=BF16, device=DEVICE), "triton", top_p=0.7)


@every_backend
def test_top_k_tells_neighbouring_floats_apart_at_any_temperature(backend):
    logits = 1 + torch.randperm(100).to(DEVICE) * 2.0**-23
    noise = torch.where(logits.argsort().argsort() < 97, 1e-30, logits)[None] ** 0.5
    noise[0, logits.argsort()[97]] = 0.5
    token = sample(logits[None], temperature=1e9, top_k=3, noise=noise, backend=backend)
    assert token == logits.argsort()[97]


@every_backend
def test_a_seed_gives_the_tokens_of_transformers(backend):
    logits, settings = randn(4, 500, dtype=BF16), {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
    torch.manual_seed(1)
    expected = warped(logits.float(), **settings).softmax(1).multinomial(1)[:, 0]
    generator = torch.Generator(DEVICE).manual_seed(1)
    assert torch.equal(sample(logits, **settings, generator=generator, backend=backend), expected)
    torch.manual_seed(1)
    assert torch.equal(sample(logits, **settings, backend="torch"), expected)


@every_backend
def test_settings_for_each_row(backend):
    logits, noise = transposed(randn(5, 300, dtype=BF16)), transposed(exponential(5, 300)) ** 4
    settings = {
        "temperature": tensor(0.0, 0.5, 1.0, 2.0, 1.0),
        "top_k": tensor(5, 0, 1000, 40, -1),
        "top_p": tensor(0.1, 0.8, 1.0, 0.5, 1.0),
        "min_p": torch.tensor(0.01, device=DEVICE),
    }
    tokens = sample(logits, **settings, noise=noise, backend=backend)
    assert torch.equal(tokens, sample(logits, **settings, noise=noise, backend="reference"))
    assert tokens[0] == logits[0].argmax() and tokens.dtype == torch.int64


@every_backend
@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.9}, {"temperature": 0}], ids=str)
def test_rows_that_are_not_finite(backend, settings):
    logits, noise = randn(5, 70, dtype=BF16), exponential(5, 70)
    logits[0], logits[1], logits[2, ::2] = torch.nan, -torch.inf, torch.nan
    logits[3, 11], logits[4, :69] = torch.inf, -torch.inf
    tokens = sample(logits, **settings, noise=noise, backend=backend)
    assert torch.equal(tokens, sample(logits, **settings, noise=noise, backend="reference"))
    assert tokens.max() < 70 and tokens[2] % 2 == 1 and tokens[3:].tolist() == [11, 69]


@every_backend
def test_settings_and_noise_that_make_no_sense_still_give_a_token(backend):
    wrong = tensor(torch.nan, -1.0, torch.inf)
    settings = {"temperature": wrong.roll(1), "top_p": wrong, "min_p": wrong}
    noise = wrong[:, None].expand(3, 70)
    tokens = sample(randn(3, 70, dtype=BF16), **settings, noise=noise, backend=backend)
    assert tokens.min() >= 0 and tokens.max() < 70


def test_tokens_come_as_often_as_their_probabilities_say():
    logits = tensor(0.1, 0.4, 0.05, 0.3, 0.15).log().expand(20_000, -1)
    shares = sample(logits, top_p=0.8).bincount(minlength=5) / len(logits)
    torch.testing.assert_close(shares, tensor(0, 0.4, 0, 0.3, 0.15) / 0.85, rtol=0.05, atol=0)


@every_backend
def test_no_rows_and_one_token(backend):
    assert sample(randn(0, 5), top_p=0.5, backend=backend).shape == (0,)
    assert sample(randn(1, 1, dtype=BF16), top_k=3, backend=backend).tolist() == [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.ones(2, 0)}, "at least one token"),
        ({"logits": torch.ones(5)}, "logits has shape"),
        ({"temperature": -1.0}, "temperature is -1.0"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": torch.ones(2)}, "top_k has dtype"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"min_p": torch.ones(3)}, "min_p has shape"),
        ({"generator": 7}, "generator is 7"),
        ({"generator": torch.Generator(), "noise": torch.ones(2, 5)}, "only one"),
    ],
)
def test_bad_arguments_leave_the_generator_alone(change, message):
    state = torch.get_rng_state()
    with pytest.raises((ValueError, TypeError), match=message):
        sample(**{"logits": torch.ones(2, 5)} | change)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32])
def test_a_graph_draws_anew_from_a_whole_vocabulary(rows):
    logits = randn(rows, 151936, dtype=BF16) * 3
    settings = {"temperature": 0.7, "top_k": 5000, "top_p": 0.9}
    check_the_last_token_kept(logits[0], "triton", **settings)
    sample(logits, **settings)
    replay = replayed(lambda: sample(logits, **settings))
    torch.manual_seed(1)
    got = torch.stack([replay().clone() for _ in range(4)])
    torch.manual_seed(1)
    expected = [sample(logits, **settings, backend="reference") for _ in range(4)]
    assert torch.equal(got, torch.stack(expected)) and len(got.unique()) > 1
