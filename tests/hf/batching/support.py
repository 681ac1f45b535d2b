"""Running requests through the engine, and holding each reply to the stock eager model."""

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import ContinuousBatchingConfig, GenerationConfig

from mixkern.hf.batching.fit import OLDEST
from tests.hf import tiny

needs_engine = pytest.mark.skipif(
    Version(transformers.__version__) < Version(OLDEST), reason=f"needs transformers {OLDEST}"
)
# Pages that do not divide the window, and steps shorter than the longest prompt.
SMALL = dict(page_size=8, num_blocks=64, max_batch_tokens=24, return_logprobs=True)


def prompts(lengths=(33, 1, 13, 5, 11)):
    return [torch.randint(3, tiny.VOCAB, (length,)).tolist() for length in lengths]


def replies(model, inputs, steps=6, generation=None, persistent=False, **settings):
    results = model.generate_batch(
        inputs,
        GenerationConfig(**dict(max_new_tokens=steps, do_sample=False) | (generation or {})),
        ContinuousBatchingConfig(**SMALL | settings),
        persistent_manager=persistent,
    )
    assert [x.error for x in results.values() if x.error] == []
    assert len(results) >= len(inputs)
    assert {len(x.generated_tokens) for x in results.values()} == {steps}
    return list(results.values())


@torch.no_grad()
def check(results, stock, greedy=True):
    """Each request alone and uncached. Log-probabilities show errors that change no token."""
    for result in results:
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=stock.device)
        reply = ids[0, len(result.prompt_ids) :]
        expected = stock(ids[:, :-1], use_cache=False).logits[0, -len(reply) :].log_softmax(-1)
        assert not greedy or reply.tolist() == expected.argmax(-1).tolist()
        chosen = expected.gather(1, reply[:, None])[:, 0].cpu()
        tiny.assert_close(torch.tensor(result.logprobs), chosen, "log-probabilities")
