"""The versions of installed packages, read without importing them."""

import importlib.metadata

from torch.torch_version import TorchVersion


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(package: str, oldest: str) -> None:
    if TorchVersion(installed(package) or "0") < oldest:
        raise ModuleNotFoundError(f"it needs {package} {oldest} or newer")
