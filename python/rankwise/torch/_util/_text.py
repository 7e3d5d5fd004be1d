"""Words the parts of errors and warnings: source lines, ranks, names, dtypes and tables."""

import os
from collections.abc import Iterable, Sequence

import torch

from rankwise import _core

from ._site import Site


def line_of(site: Site) -> str:
    return f"{os.path.basename(site[0])}:{site[1]}" if site[1] else "an unknown line"


def name_ranks(ranks: Iterable[int]) -> str:
    return _core.name_ranks(list(ranks))


def list_names(names: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the library's name for the dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
