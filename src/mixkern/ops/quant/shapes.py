"""What a group can say about its members' shapes."""

from torch import Tensor

from mixkern.ops.quant.recipe import Shape, total
from mixkern.ops.quant.rows import Rows


class MemberShapes:
    layout: list[Shape] | Rows

    @property
    def shape(self) -> list[Shape]:
        """The members' (rows, columns). After `from_rows` this waits for the device."""
        return self.layout.read_shapes() if isinstance(self.layout, Rows) else list(self.layout)

    @property
    def row_offsets(self) -> Tensor | None:
        """After `from_rows`, int64 (num_tensors + 1,): where in x the members start and end."""
        return self.layout.offsets if isinstance(self.layout, Rows) else None

    @property
    def num_tensors(self) -> int:
        """The number of members."""
        return len(self.layout.offsets) - 1 if isinstance(self.layout, Rows) else len(self.layout)

    @property
    def logical_shape(self) -> Shape:
        """(Σ rows, K), or (1, Σ elements) if K varies. After `from_rows`, x's shape."""
        if isinstance(self.layout, Rows):
            height, width = self.layout.height, self.layout.width
            return (width, height) if self.layout.transposed else (height, width)
        if not self.layout:
            return 0, 0
        if self.all_same_last_dim():
            return sum([rows for rows, _ in self.layout]), self.layout[0][1]
        return 1, total(self.layout)

    def all_same_shape(self) -> bool:
        """Whether all members have the same shape."""
        return self.all_same_first_dim() and self.all_same_last_dim()

    def all_same_first_dim(self) -> bool:
        """Whether all members have the same number of rows."""
        return _same(self._sizes(0))

    def all_same_last_dim(self) -> bool:
        """Whether all members have the same number of columns."""
        return _same(self._sizes(1))

    def get_common_first_dim(self) -> int:
        """The members' number of rows. Raises ValueError if they do not share one."""
        return self._common(0, "first")

    def get_common_last_dim(self) -> int:
        """The members' number of columns. Raises ValueError if they do not share one."""
        return self._common(1, "last")

    def _common(self, axis: int, name: str) -> int:
        sizes = self._sizes(axis)
        if not sizes or not _same(sizes):
            raise ValueError(f"the members have no common {name} dim: they have {sizes}")
        return sizes[0]

    def _sizes(self, axis: int) -> list[int]:
        if isinstance(self.layout, Rows) and axis == (0 if self.layout.transposed else 1):
            return [self.layout.width] * self.num_tensors
        return [shape[axis] for shape in self.shape]


def _same(sizes: list[int]) -> bool:
    return sizes[1:] == sizes[:-1]
