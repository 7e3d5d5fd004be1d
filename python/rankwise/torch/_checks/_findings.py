"""A finding of a check, and its text."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankwise.torch._util._site import Site
from rankwise.torch._util._text import line_of, table


class Finding(NamedTuple):
    kind: str  # As in the config's `sim.ignore`.
    ranks: Sequence[int]
    title: str
    rows: Sequence[Sequence[str]]
    hint: str
    cause: str = ""
    names: Sequence[str] = ()  # The parameters or files by which it can be switched off.

    def __str__(self) -> str:
        return self.text("--ignore")

    def text(self, ignore_option: str) -> str:
        prefix = os.path.commonprefix(list(self.names))  # noqa: RUF071 (They need not be paths.)
        pattern = prefix + "*" * (len(self.names) > 1)
        entry = f"{self.kind}:{pattern}" if pattern.strip("*") else self.kind
        cause = [f"cause: {self.cause}"] if self.cause else []
        where = f"to {ignore_option} or to sim.ignore in the config"
        note = f'note: if this is intended, add "{entry}" {where}'
        return "\n".join([self.title, *table(self.rows), *cause, f"hint: {self.hint}", note])


def site_rows(sites: Mapping[str, Site], *roles: str) -> list[tuple[str, str]]:
    return [(role, line_of(sites[role])) for role in roles if role in sites]
