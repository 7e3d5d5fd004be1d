"""Finds the line at which two ranks' paths parted, and their calls with them.

Ranks part at many harmless lines, such as `if rank == 0: print(...)`. So their traces are walked
side by side, and after each branch they meet again at the end of the smallest statement that allows
it. The branch to blame is the first one after which their calls never again add up to the same.
"""

import ast
import functools
import itertools
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise._core import Kind
from rankwise.torch._util._site import Site
from rankwise.torch._util._text import line_of, name_ranks, table

from ._records import Enter, MadeCall

_MOST_TRIED = 8  # The number of ranks from whose side the search begins.


@dataclass(slots=True)
class _Line:
    """One execution of a statement's first line."""

    number: int
    parts: list["_Frame | MadeCall"] = field(default_factory=list)


@dataclass
class _Frame:
    function: Enter
    lines: list[_Line]
    has_ended: bool = False  # Otherwise the rank was still in it when the world failed.


class _Branch(NamedTuple):
    site: Site
    ways: tuple[int, int]  # Each rank's next line, or 0 if it left the function.


def describe(traces: Sequence[Sequence[object]], blamed: Sequence[int]) -> str | None:
    linecache.checkcache()
    _statements.cache_clear()
    _lines_with_choices.cache_clear()
    frames = [_as_frames(trace) for trace in traces]
    for rank in [*blamed, 0][:_MOST_TRIED]:
        found = {
            other: branch
            for other in range(len(frames))
            if other != rank and (branch := _Walk(rank, other).run(frames[rank], frames[other]))
        }
        if found:
            return _text(rank, found)
    return None


def _text(rank: int, found: dict[int, _Branch]) -> str:
    (file, number), (own_way, _) = next(iter(found.values()))
    ways = defaultdict[int, list[int]](list, {own_way: [rank]})
    for other, branch in found.items():
        if branch.site == (file, number):
            ways[branch.ways[1]].append(other)
    rows = [
        (name_ranks(ranks), f"went on to {line_of((file, way))}", _source(file, way))
        if way
        else (name_ranks(ranks), "came to the end of that code", "")
        for way, ranks in sorted(ways.items(), key=lambda each: min(each[1]))
    ]
    title = f"branch: the ranks' paths parted at {line_of((file, number))}  {_source(file, number)}"
    hint = (
        "hint: make that line come out the same on all ranks, for example by an all_reduce of what "
        "it tests, or make the same calls on both paths"
    )
    return "\n".join([title, *table(rows if len(rows) > 1 else []), hint])


def _source(file: str, number: int) -> str:
    return linecache.getline(file, number).strip()[:100]


def _as_frames(trace: Iterable[object]) -> _Frame:
    stack = [_Frame(Enter("", ""), [_Line(0)])]
    for event in trace:
        frame = stack[-1]
        if isinstance(event, Enter):
            stack.append(_Frame(event, [_Line(0)]))
            frame.lines[-1].parts.append(stack[-1])
        elif isinstance(event, MadeCall):
            frame.lines[-1].parts.append(event)
        elif event == 0:
            frame.has_ended = True
            del stack[max(len(stack) - 1, 1) :]
        elif isinstance(event, int):
            first = next(iter(_enclosing(frame.function.file, event)), (event, event))[0]
            if first != frame.lines[-1].number:
                frame.lines.append(_Line(first))
    return stack[0]


class _Walk:
    def __init__(self, one: int, another: int) -> None:
        self._pair = {one, another}
        self._branch: _Branch | None = None
        self._collectives: tuple[list[MadeCall], list[MadeCall]] = [], []  # Since the last balance.
        self._transfers = Counter[MadeCall]()  # The one rank's, less the other's.

    def run(self, first: _Frame, second: _Frame) -> _Branch | None:
        self._walk(first, second)
        return self._branch

    def _walk(self, first: _Frame, second: _Frame) -> None:
        file, a, b, i, j = first.function.file, first.lines, second.lines, 0, 0
        while i < len(a) or j < len(b):
            if _number(a, i) == _number(b, j):
                number = a[i].number
                within = _Branch((file, number), (number, number))
                has_choice = number in _lines_with_choices(file)
                self._walk_parts(a[i].parts, b[j].parts, within if has_choice else None)
                i, j = i + 1, j + 1
                continue
            branch = _Branch((file, a[i - 1].number), (_number(a, i), _number(b, j)))
            end_a, end_b = _where_paths_join(_enclosing(file, branch.site[1]), a, i, b, j)
            parts = [
                [p for line in lines for p in line.parts] for lines in (a[i:end_a], b[j:end_b])
            ]
            is_held_up = (i == len(a) and not first.has_ended) or (
                j == len(b) and not second.has_ended
            )
            self._count(parts[0], parts[1], None if is_held_up or not branch.site[1] else branch)
            i, j = end_a, end_b

    def _walk_parts(
        self, a: list[_Frame | MadeCall], b: list[_Frame | MadeCall], branch: _Branch | None
    ) -> None:
        """A line may run any number of hooks and generators. Those with calls are compared."""
        calling = {p.function for p in a + b if isinstance(p, _Frame) and any(self._calls_in([p]))}

        def matters(part: _Frame | MadeCall) -> bool:
            if isinstance(part, _Frame):
                return part.function in calling
            return self._pair.issubset(part.ranks)

        for first, second in itertools.zip_longest(filter(matters, a), filter(matters, b)):
            if (
                isinstance(first, _Frame)
                and isinstance(second, _Frame)
                and first.function == second.function
            ):
                self._walk(first, second)
            else:
                self._count([first] if first else [], [second] if second else [], branch)

    def _count(
        self, a: Iterable[_Frame | MadeCall], b: Iterable[_Frame | MadeCall], branch: _Branch | None
    ) -> None:
        was_even = self._is_even()
        for side, parts in enumerate((a, b)):
            for call in self._calls_in(parts):
                if call.kind is Kind.SEND:
                    self._transfers[call] += 1 if side else -1
                else:
                    self._collectives[side].append(call)
        if self._is_even():
            self._branch, self._collectives = None, ([], [])
        elif was_even:
            self._branch = branch

    def _is_even(self) -> bool:
        return self._collectives[0] == self._collectives[1] and not any(self._transfers.values())

    def _calls_in(self, parts: Iterable[_Frame | MadeCall]) -> Iterator[MadeCall]:
        """Yields those that concern both ranks."""
        for part in parts:
            if isinstance(part, _Frame):
                for line in part.lines:
                    yield from self._calls_in(line.parts) if line.parts else ()
            elif self._pair.issubset(part.ranks):
                yield part


def _number(lines: list[_Line], index: int) -> int:
    return lines[index].number if index < len(lines) else 0


def _where_paths_join(
    ranges: Iterable[tuple[int, int]], a: list[_Line], i: int, b: list[_Line], j: int
) -> tuple[int, int]:
    """Returns where both have left one of the ranges for the same line."""
    for first, last in ranges:
        while first <= _number(a, i) <= last:
            i += 1
        while first <= _number(b, j) <= last:
            j += 1
        if _number(a, i) == _number(b, j):
            return i, j
    return len(a), len(b)


def _enclosing(file: str, number: int) -> list[tuple[int, int]]:
    return _statements(file).get(number, [])


@functools.cache
def _statements(file: str) -> dict[int, list[tuple[int, int]]]:
    """For each line, the ranges of the statements and loop bodies around it, innermost first."""
    ranges = defaultdict[int, list[tuple[int, int]]](list)
    for node in _nodes(file):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            spans = [(node.lineno, node.end_lineno or node.lineno)]
            if isinstance(node, ast.For | ast.While):
                spans.append((node.body[0].lineno, node.body[-1].end_lineno or node.lineno))
            for first, last in spans:
                for number in range(first, last + 1):
                    ranges[number].insert(0, (first, last))
    return ranges


@functools.cache
def _lines_with_choices(file: str) -> set[int]:
    """Returns the statements that may branch without going to another line."""
    return {
        _enclosing(file, node.lineno)[0][0]
        for node in _nodes(file)
        if (isinstance(node, ast.If) and node.body[0].lineno == node.test.end_lineno)
        or (isinstance(node, ast.IfExp | ast.BoolOp) and _enclosing(file, node.lineno))
    }


def _nodes(file: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return ()
