"""Writing a file so that a failure or an interrupt leaves the older one whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An empty file to write, which then takes the place and the mode of `target`.

    A link is itself replaced: what it points to may be shared, as the hub's cache is.
    """
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.touch(exist_ok=False)
        mode = (target if target.is_file() and not target.is_symlink() else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
