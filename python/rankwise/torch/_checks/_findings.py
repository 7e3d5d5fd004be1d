"""A finding of a check, and the parts of its text."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwise import _core

from ._records import Site


class Finding(NamedTuple):
    kind: str  # As in the config's `sim.ignore`.
    ranks: Sequence[int]
    title: str
    rows: Sequence[Sequence[str]]
    hint: str
    cause: str = ""
    names: Sequence[str] = ()  # The parameters or files by which it can be switched off.

    def __str__(self) -> str:
        prefix = os.path.commonprefix(list(self.names))  # noqa: RUF071 (They need not be paths.)
        pattern = prefix + "*" * (len(self.names) > 1)
        entry = f"{self.kind}:{pattern}" if pattern.strip("*") else self.kind
        cause = [f"cause: {self.cause}"] if self.cause else []
        note = (
            f'note: if this is intended, add "{entry}" to --ignore or to sim.ignore in the config'
        )
        return "\n".join([self.title, *table(self.rows), *cause, f"hint: {self.hint}", note])


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def line_of(site: Site) -> str:
    return f"{os.path.basename(site[0])}:{site[1]}" if site[1] else "an unknown line"


def site_rows(sites: Mapping[str, Site], *roles: str) -> list[tuple[str, str]]:
    return [(role, line_of(sites[role])) for role in roles if role in sites]


def name_ranks(ranks: Iterable[int]) -> str:
    return _core.name_ranks(list(ranks))


def list_names(names: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
