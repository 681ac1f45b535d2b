"""Train a small indexer to find the keys that a frozen attention layer cares about.

Runs on the CPU in a few seconds. Recall is the share of dense attention's top keys that the indexer
also picks, on a sequence that it has not seen.
"""

import torch
from torch import nn

import mixkern

TOKENS, WIDTH, HEADS, DIM = 256, 32, 4, 32
INDEX_HEADS, INDEX_DIM, TOPK = 4, 16, 16
END = torch.arange(1, TOKENS + 1)
EVERY_KEY = END.expand(TOKENS, -1).tril() - 1  # row t is 0..t, then −1


class Attention(nn.Module):
    """The teacher, with random weights."""

    def __init__(self):
        super().__init__()
        self.q, self.kv = nn.Linear(WIDTH, HEADS * DIM), nn.Linear(WIDTH, DIM)

    @torch.no_grad()
    def target(self, x, indices):
        q = self.q(x).view(-1, HEADS, DIM)
        return mixkern.sparse_attention(q, self.kv(x), indices, scale=0.5, return_target=True)[1]


class Indexer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(WIDTH, INDEX_HEADS * INDEX_DIM), nn.Linear(WIDTH, INDEX_DIM)
        self.weights = nn.Linear(WIDTH, INDEX_HEADS)
        nn.init.ones_(self.weights.bias)

    def forward(self, x):
        return self.q(x).view(-1, INDEX_HEADS, INDEX_DIM), self.k(x), self.weights(x)


def recall(attention, indexer, x):
    best = mixkern.select_topk(attention.target(x, EVERY_KEY), TOPK, end=END)
    chosen = mixkern.indexer_topk(*indexer(x), TOPK, end=END)
    found = (best[:, :, None] == chosen[:, None]).any(-1)
    return found[4 * TOPK :].float().mean().item()  # early tokens have few keys to get wrong


def train(steps=150):
    """Yields the step and the recall, from before the first step to after the last."""
    torch.manual_seed(0)
    attention, indexer, unseen = Attention(), Indexer(), torch.randn(TOKENS, WIDTH)
    optimizer = torch.optim.Adam(indexer.parameters(), lr=1e-2)
    yield 0, recall(attention, indexer, unseen)
    for step in range(1, steps + 1):
        x = torch.randn(TOKENS, WIDTH)
        q, k, weights = indexer(x)
        # Warm up on every key, then learn from the indexer's own choice.
        warming = step <= steps // 3
        indices = EVERY_KEY if warming else mixkern.indexer_topk(q, k, weights, 4 * TOPK, end=END)
        loss = mixkern.indexer_loss(q, k, weights, indices, attention.target(x, indices))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % (steps // 6) == 0:
            yield step, recall(attention, indexer, unseen)


if __name__ == "__main__":
    for step, share in train():
        print(f"step {step:3}: recall of the top {TOPK} keys {share:.0%}")
