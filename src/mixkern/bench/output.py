"""Writing results, so that an interrupted run leaves an earlier run's file whole."""

from pathlib import Path
from tempfile import TemporaryFile

from mixkern._core.files import replacing


def check_writable(path: Path) -> None:
    """Raise what `write` would, without touching the file."""
    if not _is_stream(path):
        TemporaryFile(dir=path.resolve().parent).close()


def write(path: Path, contents: bytes) -> None:
    if _is_stream(path):
        path.write_bytes(contents)
        return
    with replacing(path.resolve()) as partial:
        partial.write_bytes(contents)


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.exists() and not path.is_file()
