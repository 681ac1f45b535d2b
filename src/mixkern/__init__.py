"""Kernels for the sequence mixers and number formats of today's language models."""

from mixkern.hf import *  # noqa: F403
from mixkern.ops.attention import *  # noqa: F403
from mixkern.ops.moe import *  # noqa: F403
from mixkern.ops.quant import *  # noqa: F403
from mixkern.ops.sparse import *  # noqa: F403
from mixkern.ops.ssd import *  # noqa: F403
