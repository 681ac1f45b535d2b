"""The adapter for a causal model's loss.

The model's own `forward` still runs, but on a view of the model. There the head returns a note of
its input, the note collects what `forward` does to the logits, and the loss function settles it.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput
from transformers.utils.import_utils import is_tracing

from mixkern._versions.torch import hooks_see_output
from mixkern.hf.adapters import head
from mixkern.hf.adapters.adapter import Adapter, Layer
from mixkern.hf.options import Options
from mixkern.hf.patching.classes import is_replaced, is_wrapped, stock_forward
from mixkern.hf.patching.models import models_in
from mixkern.ops.cross_entropy import linear_cross_entropy
from mixkern.patch_report import Left

_IGNORED = -100


def find(model: nn.Module, options: Options) -> Iterator[Layer | Left]:
    if not options.fused_loss:
        return
    models = models_in(model)
    causal = [
        (path, module)
        for path, module in model.named_modules()
        if module in models and module.get_output_embeddings() is not None
    ]
    if not causal:
        yield Left("", type(model).__name__, "it has no language-model head, so no loss to fuse")
    elif models[0].can_generate() and models[0].get_output_embeddings() is None:
        yield Left("", type(model).__name__, "it keeps its logits, since it does not name its head")
        return
    for path, module in causal:
        if reason := _forward_obstacle(module) or _obstacle(module):
            yield Left(path, type(module).__name__, f"it keeps its logits, since {reason}")
        else:
            yield Layer(path, module, LOSS)


def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    stock = stock_forward(model)
    if not model.training:
        return stock(model, *args, **kwargs)
    labels = kwargs.get("labels")
    if labels is None and len(args) > 1:
        labels = inspect.signature(stock).bind(model, *args, **kwargs).arguments.get("labels")
    if labels is None:
        return stock(model, *args, **kwargs)
    if reason := _obstacle(model):
        if not torch.compiler.is_compiling():
            warnings.warn(f"mixkern forms the logits despite fused_loss: {reason}", stacklevel=2)
        return stock(model, *args, **kwargs)

    ignore_index = kwargs.get("ignore_index", _IGNORED)
    if (shifted := kwargs.get("shift_labels")) is None:
        shifted = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = _Targets(shifted.flatten(), ignore_index, kwargs.get("num_items_in_batch"))
    out = stock(_View(model, targets.loss), *args, **kwargs)
    if isinstance(out, ModelOutput):
        return type(out)(**{name: x for name, x in out.items() if not isinstance(x, Unformed)})
    return tuple(None if isinstance(x, Unformed) else x for x in out)


LOSS = Adapter("linear_cross_entropy", forward=forward)


class Unformed:
    """Logits that do not exist: `outer` · z, or given `inner`, `outer` · tanh(`inner` · z).

    z is `layer(hidden)`. Anything else that is asked of them raises.
    """

    def __init__(
        self, layer: Any, hidden: Tensor, outer: float = 1.0, inner: float | None = None
    ) -> None:
        self.layer, self.hidden, self.outer, self.inner = layer, hidden, outer, inner

    def __mul__(self, factor: Any) -> "Unformed":
        if isinstance(factor, Tensor):
            raise TypeError("the logits are scaled by a tensor")
        return Unformed(self.layer, self.hidden, self.outer * factor, self.inner)

    def __truediv__(self, divisor: Any) -> "Unformed":
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.tanh or args[0].inner is not None:
            return NotImplemented
        return Unformed(args[0].layer, args[0].hidden, 1.0, args[0].outer)

    def contiguous(self) -> "Unformed":
        return self

    def settings(self) -> dict[str, Any]:
        if self.inner is None:
            return {"scale": self.outer}
        return {"scale": self.inner * self.outer, "softcap": abs(self.outer)}

    float = contiguous


class _Head:
    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, hidden: Tensor) -> Unformed:
        return Unformed(self._layer, hidden)


class _View:
    """A model with another head and loss function. The model itself is never changed."""

    def __init__(self, model: Any, loss_function: Callable[..., Tensor]) -> None:
        self._model, self.loss_function = model, loss_function

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        if isinstance(value, nn.Module) and value is self._model.get_output_embeddings():
            return _Head(value)
        if value is not None and value is _text_model(self._model):
            return partial(stock_forward(value), type(self)(value, self.loss_function))
        return value


def _text_model(model: Any) -> nn.Module | None:
    """The causal model inside a wrapper that has no head of its own."""
    head = model.get_output_embeddings()
    for part in model.children():
        if isinstance(part, PreTrainedModel) and any(x is head for x in part.children()):
            return part
    return None


class _Targets:
    """A pass's shifted labels.

    The products can skip ignored tokens only if the host knows their number. It is sent for before
    the decoder runs, so that the GPU has that work queued by the time that the host reads it.
    """

    def __init__(self, labels: Tensor, ignore_index: int, items: Tensor | int | None) -> None:
        self._labels, self._ignore_index, self._items = labels, ignore_index, items
        self._sent: tuple[Tensor, Any] | None = None
        if labels.is_cuda and not is_tracing(labels):
            count = (labels != ignore_index).sum().to("cpu", non_blocking=True)
            self._sent = count, torch.cuda.current_stream(labels.device).record_event()

    def loss(self, logits: Unformed, *_: Any, **__: Any) -> Tensor:
        return head.through(logits.layer, logits.hidden, partial(self._loss, logits))

    def _loss(self, logits: Unformed, operands: head.Operands) -> Tensor:
        hidden, weight, bias, low_rank = operands
        hidden, labels = hidden.flatten(0, -2), self._labels.to(weight.device)
        if low_rank is not None:
            low_rank = low_rank[0].flatten(0, -2), low_rank[1]
        if len(hidden) == len(labels) and (kept := self._kept(labels)) is not None:
            hidden, labels = hidden.index_select(0, kept), labels[kept]
            low_rank = low_rank and (low_rank[0].index_select(0, kept), low_rank[1])
        options = logits.settings()
        options.update(bias=bias, ignore_index=self._ignore_index)
        reduction: Any = "mean" if self._items is None else "sum"
        loss = linear_cross_entropy(
            hidden, weight, labels, reduction=reduction, low_rank=low_rank, **options
        )
        # Divided here, since FSDP2 may cast what leaves the head, and a sum overflows float16.
        items = self._items.to(loss.device) if isinstance(self._items, Tensor) else self._items
        return loss if items is None else loss / items

    def _kept(self, labels: Tensor) -> Tensor | None:
        """The tokens to compute, if leaving out the others is worth a copy."""
        if self._sent is None:
            return None
        count, arrival = self._sent
        arrival.synchronize()
        size = -(-int(count) // 256) * 256  # few distinct sizes; ignored tokens fill them up
        if size > 0.95 * len(labels):
            return None
        return (labels == self._ignore_index).byte().argsort(stable=True)[:size]


def _obstacle(model: Any) -> str | None:
    """What may also arise after `patch`, so that every pass asks."""
    if model.loss_function is not ForCausalLMLoss:
        return "its loss_function is not transformers' own"
    if (inner := _text_model(model)) is not None and (hooks_see_output(inner) or is_wrapped(inner)):
        return "a hook or a wrapper reads its text model's output"
    return head.obstacle(model.get_output_embeddings())


def _forward_obstacle(model: Any) -> str | None:
    stock = stock_forward(model)
    if not stock.__module__.startswith("transformers.") or (
        is_wrapped(model) and not is_replaced(model)
    ):
        return "it has a forward of its own; patch before wrapping it"
    settled: list[Any] = []

    def settle(logits: Any, *_: Any, **__: Any) -> Tensor:
        settled.append(logits)
        return torch.zeros((), device="cpu")

    ids = torch.zeros(1, 2, dtype=torch.int64, device="cpu")
    routed = {"output_router_logits": False}
    try:
        stock(_Rehearsal(model, settle), input_ids=ids, labels=ids, return_dict=True, **routed)
    except (AttributeError, TypeError) as error:
        return f"its forward does more with them than scale and cap them ({error})"
    if [type(logits) for logits in settled] != [Unformed]:
        return "its forward does not hand its head's output to loss_function"
    return None


class _Rehearsal(_View):
    """A view in which no layer runs, for finding out what `forward` asks of the logits."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return _Idle(value) if isinstance(value, nn.Module) else value

    def get_input_embeddings(self) -> "_Idle":
        return _Idle(self._model.get_input_embeddings())


class _Idle(NamedTuple):
    layer: nn.Module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.layer, name)
        return _Idle(value) if isinstance(value, nn.Module) else value

    def __call__(self, *args: Any, **_: Any) -> Any:
        return _Outputs() if isinstance(self.layer, PreTrainedModel) else args[0]


class _Outputs:
    """A decoder's, with hidden states and nothing else."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.zeros(1, 2, 1, device="cpu")

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> None:
        return None
