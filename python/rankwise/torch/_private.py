"""Reaches the names that PyTorch does not promise to keep."""

import importlib
from typing import Any

import torch

from .. import BackendError

TESTED = "2.13 and 2.16"
C10D = "torch.distributed.distributed_c10d"


def private(module: str, path: str) -> Any:
    try:
        found: Any = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise BackendError(
            f"Rankwise needs PyTorch's private name {module}.{path}, which version "
            f"{torch.__version__} lacks; it was tested with {TESTED}"
        ) from error
    return found
