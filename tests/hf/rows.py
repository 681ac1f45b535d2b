"""Random rows of documents, with padding around them and masked tokens inside."""

import itertools
import random
from dataclasses import dataclass

import torch

from tests.hf import tiny
from tests.support import DEVICE


@dataclass
class Rows:
    ids: torch.Tensor
    numbers: torch.Tensor  # each real token's document in its row, from 1; 0 where it is masked
    positions: torch.Tensor

    @property
    def real(self):
        return self.numbers > 0

    def documents(self):
        """Each one's row, and its slots from the first real token to the last."""
        for row, numbers in enumerate(self.numbers):
            for number in range(1, int(numbers.max()) + 1):
                slots = (numbers == number).nonzero()[:, 0].tolist()
                yield row, slice(slots[0], slots[-1] + 1)

    def marked_by(self, mark):
        """A model's inputs, in which only `mark` parts the documents."""
        inputs = dict(input_ids=self.ids, attention_mask=self.real.long())
        if mark == "attention_mask":
            return inputs | {mark: self.numbers}
        if mark == "cu_seq_lens_q":
            width = self.ids.shape[1]
            starts = {0, *(row * width + slots.start for row, slots in self.documents())}
            return inputs | {mark: self.ids.new_tensor([*sorted(starts), self.ids.numel()]).int()}
        return inputs | {mark: self.numbers.int() if mark == "seq_idx" else self.positions}


def draw(seed, documents=3, holes=True, rows=2, length=44):
    """The positions start at 0 in each document, and count its masked tokens."""
    rng = random.Random(seed)
    numbers, positions = torch.zeros(2, rows, length, dtype=torch.long)
    for row in range(rows):
        cuts = [0, *sorted(rng.sample(range(1, length), documents - 1)), length]
        for number, (start, end) in enumerate(itertools.pairwise(cuts), 1):
            if end - start > 6:
                start, end = start + rng.choice([0, 0, 3]), end - rng.choice([0, 0, 2])
            numbers[row, start:end], positions[row, start:end] = number, torch.arange(end - start)
            for slot in range(start + 1, end - 1):
                if holes and rng.random() < 0.2:
                    numbers[row, slot] = positions[row, slot] = 0
    ids = torch.randint(3, tiny.VOCAB, (rows, length))
    return Rows(ids.to(DEVICE), numbers.to(DEVICE), positions.to(DEVICE))


def alone(stock, rows, positions=True):
    """The real tokens' logits, from the stock model on each document by itself."""
    scans = stock.config.model_type in (*tiny.RECURRENT, "glm5_next_text")
    logits = []
    for row, slots in rows.documents():
        ids, real = rows.ids[row, None, slots], rows.real[row, slots]
        # A stock scan does not skip masked tokens, so they are taken out. A window counts them.
        kept = real if scans else torch.ones_like(real)
        inputs = {} if scans else dict(attention_mask=real[None].long())
        if (positions or scans) and stock.config.model_type != "mamba2":
            inputs["position_ids"] = rows.positions[row, None, slots][:, kept]
            inputs["attention_mask"] = real[None, kept].long()
        logits.append(stock(ids[:, kept], use_cache=False, **inputs).logits[0, real[kept]])
    return torch.cat(logits)


def check_logits(call, stock, rows, mark="position_ids"):
    """Returns both sides' logits of the real tokens."""
    out = call(**rows.marked_by(mark)).logits
    expected = alone(stock, rows, mark == "position_ids")
    assert out.isfinite().all()
    tiny.assert_close(out[rows.real], expected)
    return out[rows.real], expected


def check_backward(model, stock, rows, mark="position_ids", call=None):
    out, expected = check_logits(model if call is None else call, stock, rows, mark)
    tiny.compare_gradients(model, out, stock, expected)
