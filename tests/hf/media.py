"""Documents with images, and the comparisons that hold a patched wrapper to its stock self."""

import inspect
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

import mixkern
from mixkern.hf.architectures import WRAPPERS
from tests.hf import tiny
from tests.hf.tiny_wrappers import CLOSING, KINDS, MEDIA, OPENING, VIDEO
from tests.support import DEVICE

_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


@dataclass
class Document:
    ids: torch.Tensor
    media: list  # the inputs for each of its images


def draw(model, layouts=((3, 9, 2), (7,), (1, 4))):
    """A layout gives the lengths of a document's texts, with an image between each two."""
    kind, documents = KINDS[model.config.model_type], []
    image = torch.tensor([OPENING, *[MEDIA] * kind.tokens, CLOSING])
    for lengths in layouts:
        texts = [torch.randint(3, 60, (x,)) for x in lengths]
        parts = [x for text in texts for x in (image, text)][1:]
        documents.append(Document(torch.cat(parts), [_image(kind) for _ in lengths[1:]]))
    return documents


def _image(kind):
    return {
        name: torch.rand(x) if isinstance(x, tuple) else torch.tensor(x)
        for name, x in kind.media.items()
    }


def inputs(model, documents, ids, **others):
    """`ids` holds the documents, in their order."""
    kind = KINDS[model.config.model_type]
    media = [x for document in documents for x in document.media] or [_image(kind)] * kind.required
    axes = {"pixel_values": kind.axis}
    names = media[0] if media else ()
    out = {name: torch.cat([x[name] for x in media], axes.get(name, 0)) for name in names}
    known = inspect.signature(model.forward).parameters
    out |= {name: (ids == MEDIA) + 2 * (ids == VIDEO) for name in _TYPES if name in known}
    return {name: x.to(DEVICE) for name, x in (out | others | {"input_ids": ids}).items()}


def single(model, document):
    """Without a mask, some stock models take an image's repeated positions for new documents."""
    ids = document.ids[None]
    return inputs(model, [document], ids, attention_mask=torch.ones_like(ids))


def padded(model, documents, side="left"):
    ids = pad_sequence([x.ids for x in documents], batch_first=True, padding_side=side)
    return inputs(model, documents, ids, attention_mask=(ids != 0).long())


def packed(model, documents, mark):
    """One row, in which only `mark` parts the documents."""
    ids, lengths = torch.cat([x.ids for x in documents])[None], [len(x.ids) for x in documents]
    if mark == "position_ids":
        marks = torch.cat([positions(model, x) for x in documents], -1)
    else:
        marks = torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths))[None]
    return inputs(model, documents, ids, **{mark: marks})


def positions(model, document):
    """Those that the stock model gives it."""
    counted = torch.arange(len(document.ids))[None]
    if WRAPPERS[model.config.model_type].positions != "spatial":
        return counted
    seen = []
    hook = model.get_decoder().register_forward_pre_hook(
        lambda *call: seen.append(call[2]["position_ids"]), with_kwargs=True
    )
    with hook, torch.no_grad():
        model(**single(model, document))
    return counted.expand(3, 1, -1) if seen[0] is None else seen[0].cpu()


def alone(stock, documents):
    return torch.cat([stock(**single(stock, x), use_cache=False).logits[0] for x in documents])


def real_logits(model, given):
    return model(**given).logits[given["input_ids"] != 0]


@torch.no_grad()
def check_padded(model, stock, side):
    documents = draw(stock)
    tiny.assert_close(real_logits(model, padded(stock, documents, side)), alone(stock, documents))


@torch.no_grad()
def check_packed(model, stock, mark):
    documents = draw(stock)
    tiny.assert_close(real_logits(model, packed(stock, documents, mark)), alone(stock, documents))


def check_gradients(model, stock):
    documents = draw(stock)
    out = real_logits(model, packed(stock, documents, "attention_mask"))
    tiny.compare_gradients(model, out, stock, alone(stock, documents))


@torch.no_grad()
def check_generation(model, stock, steps=3, **options):
    documents = draw(stock)
    out = model.generate(
        **padded(stock, documents),
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
        suppress_tokens=[0, MEDIA, OPENING, CLOSING, VIDEO],
        **options,
    )
    for row, document in enumerate(documents):
        ids = torch.cat([document.ids, out.sequences[row, -steps:-1].cpu()])
        expected = alone(stock, [Document(ids, document.media)])[-steps:]
        tiny.assert_close(torch.stack(out.logits)[:, row], expected)


@torch.no_grad()
def check_text(model, stock):
    documents = draw(stock, [(17,), (1,), (15,)])
    for given in padded(stock, documents), packed(stock, documents, "attention_mask"):
        tiny.assert_close(real_logits(model, given), alone(stock, documents))


def check_fused_loss(model, stock):
    report = mixkern.patch(model, fused_loss=True)
    assert tiny.on_mixkern(report, "linear_cross_entropy"), report.left[-1].reason
    given = padded(stock, draw(stock), "right")
    labels = given["input_ids"].where(given["input_ids"] > MEDIA, -100)
    model.training = True  # the towers' dropout stays off
    out, expected = (x(**given, labels=labels) for x in (model, stock))
    assert out.logits is None
    tiny.assert_close(out.loss, expected.loss, "loss")


CHECKS = {
    "left": partial(check_padded, side="left"),
    "right": partial(check_padded, side="right"),
    "positions": partial(check_packed, mark="position_ids"),
    "gradients": check_gradients,
    "dynamic": check_generation,
    "static": partial(check_generation, cache_implementation="static"),
    "text": check_text,
    "fused loss": check_fused_loss,
}
