"""Reads the files and the console blocks of a page. Pages keep to these conventions:

- A block is saved as a file if its first line is a comment with the file's name, or if it opens
  like ```json title="world.json". Each NAME.cpp is compiled to build/NAME, unless the page runs
  `cmake -B build` itself. The example programs are in build/bin.
- In a console block, a line that starts with "$ " is a command, and a backslash continues it. Each
  other line must match a whole line of the block's output, in order. "..." matches any text.
- Each command must succeed. A comment such as <!-- exit 1 --> before the block gives another status
  for its last command. A pipeline has the status of its last program.
- No other block is run. Every page needs at least one console block.
"""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

NAME = r"(\w[\w./-]*\.\w+)"


@dataclass
class File:
    name: str
    text: str


@dataclass
class Session:
    """A console block."""

    line: int
    commands: list[str]
    shown: list[str]  # The lines of output.
    status: int  # The exit status of the last command.

    def first_missing(self, output: str) -> str | None:
        """Returns the first shown line that the output does not have in its place."""
        lines = iter(output.splitlines())
        for shown in self.shown:
            pattern = ".*".join(re.escape(part) for part in shown.split("..."))
            if not any(re.fullmatch(pattern, line.rstrip()) for line in lines):
                return shown
        return None


def read_session(text: str, line: int, status: int) -> Session:
    session = Session(line, [], [], status)
    for row in re.split(r"(?<!\\)\n", text):  # A backslash continues a command.
        if row.startswith("$ "):
            session.commands.append(row[2:])
        elif row.strip() not in ("", "..."):
            session.shown.append(row.rstrip())
    if not session.commands:
        raise ValueError(f"the console block on line {line} has no line that starts with '$ '")
    return session


def read_blocks(markdown: str) -> list[File | Session]:
    blocks: list[File | Session] = []
    status = 0
    for token in MarkdownIt().parse(markdown):
        if token.type == "fence" and token.map:
            titled = re.search(f'title="{NAME}"', token.info)
            commented = re.match(f"(?://|#) {NAME}\n", token.content)
            if token.info.split()[:1] == ["console"]:
                blocks.append(read_session(token.content, token.map[0] + 1, status))
            elif name := titled or commented:
                blocks.append(File(name[1], token.content))
        marked = re.fullmatch(r"<!-- exit (\d+) -->", token.content.strip())
        status = int(marked[1]) if marked else 0
    return blocks
