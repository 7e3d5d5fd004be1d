"""Does what a page tells its reader to do, in an empty folder, and checks the output."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from blocks import File, Session, read_blocks
from shell import shell

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "manual"  # It is kept, so that only changed programs are compiled again.


class PageError(Exception):
    """The page does not work as it says."""


@dataclass
class Installation:
    prefix: Path
    programs: Path  # The repository's example programs.


def save(folder: Path, files: dict[str, str]) -> None:
    """Writes the files that are new or have changed."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path = folder / name
        if ROOT in path.resolve().parents and BUILD.resolve() not in path.resolve().parents:
            raise PageError(f"{name} would be saved into the repository; give it another name")
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def link_repository(folder: Path) -> None:
    for name in ("configs", "examples"):
        link(folder / name, ROOT / name)


def compile_programs(page: Path, files: dict[str, str], prefix: Path) -> list[Path]:
    """Compiles each NAME.cpp, and returns the programs."""
    names = [Path(name).stem for name in files if re.fullmatch(r"[^/]+\.cpp", name)]
    if not names:
        return []
    sources = BUILD / "pages" / page.stem
    link_repository(sources)
    for old in sources.iterdir():
        if old.is_file() and old.name not in files:
            old.unlink()
    save(sources, files)
    tree = BUILD / "cmake"
    options = ["-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", "-Urankwise_DIR", f"-DPAGE={sources}"]
    for arguments in (["-S", Path(__file__).parent, "-B", tree, *options], ["--build", tree]):
        done = subprocess.run(["cmake", *map(str, arguments)], capture_output=True, text=True)
        if done.returncode != 0:
            raise PageError(f"{page}: a program does not compile:\n{done.stdout}{done.stderr}")
    return [sources / "build" / name for name in names]


def environment(home: Path, prefix: Path) -> dict[str, str]:
    """That of a new user, outside any launcher, who has installed Rankwise."""
    foreign = re.compile(r"RANK|OMPI_|PMI_|SLURM_|TORCHELASTIC_|PYTEST_|CI$")
    variables = {name: value for name, value in os.environ.items() if not foreign.match(name)}
    path = f"{Path(sys.executable).parent}:{prefix / 'bin'}:{os.environ['PATH']}"
    return variables | {"HOME": str(home), "PATH": path}


def check(page: Path, session: Session, run: Callable[[str], tuple[int, str]]) -> None:
    printed = transcript = ""
    for number, command in enumerate(session.commands, 1):
        status, output = run(command)
        printed += output
        transcript += f"\n$ {command}\n{output}"
        expected = session.status if number == len(session.commands) else 0
        if status != expected:
            problem = f"the exit status is {status}, not {expected}"
            raise PageError(f"{page}:{session.line}: {problem}\n{transcript}")
    if missing := session.first_missing(printed):
        problem = f"this line was not printed, or not in this order:\n{missing}"
        raise PageError(f"{page}:{session.line}: {problem}\n{transcript}")
    print(transcript, end="")


def run_page(page: Path, installation: Installation, home: Path) -> None:
    blocks = read_blocks(page.read_text())
    commands = [text for block in blocks if isinstance(block, Session) for text in block.commands]
    if not commands:
        raise PageError(f"{page} has no console block")
    builds_itself = any(command.startswith("cmake -B build") for command in commands)

    folder = home / "project"
    link_repository(folder)
    link(folder / "build" / "bin", installation.programs)
    link(folder / "build" / "demo" / "bin", installation.programs)  # Where scripts/demo puts them.
    link(home / ".local", installation.prefix)

    # A file's first version is there from the start. A later one replaces it when it is shown.
    files = {block.name: block.text for block in reversed(blocks) if isinstance(block, File)}
    unsaved = dict(files)

    def save_and_compile() -> None:
        save(folder, unsaved)
        if not builds_itself and any(name.endswith((".cpp", ".hpp")) for name in unsaved):
            for program in compile_programs(page, files, installation.prefix):
                link(folder / "build" / program.name, program)
        unsaved.clear()

    with shell(folder, environment(home, installation.prefix)) as run:
        for block in blocks:
            if isinstance(block, Session):
                save_and_compile()
                check(page, block, run)
            elif block.text != files[block.name]:
                files[block.name] = unsaved[block.name] = block.text
    save_and_compile()
