"""Train a small hybrid model whose tokens are spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mixkern import distributed

VOCAB, HEADS, SIZE, TOKENS = 32, 4, 16, 256
WIDTH = HEADS * SIZE


class Hybrid(nn.Module):
    """A convolution, a scan and attention, all on one layout of the tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.taps = nn.Parameter(torch.randn(WIDTH, 4) / 2)
        self.select, self.qkv = nn.Linear(WIDTH, HEADS + 2 * SIZE), nn.Linear(WIDTH, 3 * WIDTH)
        self.A_log, self.sinks = nn.Parameter(torch.zeros(HEADS)), nn.Parameter(torch.zeros(HEADS))

    def forward(self, ids: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        h = self.embed(ids)
        x = distributed.causal_conv1d(h, self.taps, activation="silu", group=group)
        dt, B, C = self.select(x).split([HEADS, SIZE, SIZE], -1)
        x, A = x.unflatten(-1, (HEADS, SIZE)), -self.A_log.exp()
        y = distributed.ssd(x, dt, A, B[:, :, None], C[:, :, None], dt_softplus=True, group=group)
        h = h + y.flatten(2)
        q, k, v = self.qkv(h).unflatten(-1, (3, HEADS, SIZE)).unbind(2)
        y = distributed.attention(q, k, v, causal=True, window=32, sinks=self.sinks, group=group)
        return self.head(h + y.flatten(2))


def train(group: dist.ProcessGroup | None, device: str, steps: int) -> list[float]:
    """Learn to repeat the token before the last. Returns each step's loss."""
    torch.manual_seed(0)  # the same weights and text on every rank
    model, losses = Hybrid().to(device), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        text = torch.randint(VOCAB, (2, TOKENS + 1)).to(device)
        ids, labels = (distributed.shard(x, group=group) for x in (text[:, 1:], text[:, :-1]))
        loss = F.cross_entropy(model(ids, group).mT, labels, reduction="sum") / (2 * TOKENS)
        optimizer.zero_grad()
        loss.backward()
        for part in loss.detach(), *(weight.grad for weight in model.parameters()):
            dist.all_reduce(part, group=group)
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    gpus = torch.cuda.is_available()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpus else "gloo")
    losses = train(None, "cuda" if gpus else "cpu", steps=30)
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {dist.get_world_size()} ranks")
    dist.destroy_process_group()
