"""Runs clang-tidy for scripts/lint, on all cores, and skips the units that have passed before.

    clang_tidy.py BUILD_FOLDER UNIT...

A pass is remembered under a hash of all that decides it: clang-tidy's version and settings, the
compile command, and the text of the unit with every header that it includes. The clone's own path
is left out, so clones share their passes. The hashes are empty files in
~/.cache/rankwise/clang-tidy, which is safe to delete.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The analyzer would step through fmt's compile-time check of each format string, which the
# compilers have run already.
FLAGS = ["-DFMT_CONSTEVAL=", "-Wno-unknown-warning-option"]
# The analyzer allocates heavily, and is faster with mimalloc.
ENVIRONMENT = os.environ | {"LD_PRELOAD": "libmimalloc.so", "MIMALLOC_LARGE_OS_PAGES": "1"}
ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankwise/clang-tidy"


def hash_inputs(tidy: list[str], entry: dict[str, str]) -> str:
    # Unlike plain -E, this keeps comments and macros, which some checks read.
    preprocess = ["clang++-22", *shlex.split(entry["command"])[1:], *FLAGS]
    preprocess += ["-w", "-E", "-frewrite-includes", "-o", "-"]
    inputs = repr([tidy, entry]).encode()
    for command in ([*tidy, "--version"], [*tidy, "--dump-config"], preprocess):
        inputs += subprocess.check_output(command, cwd=entry["directory"])
    return hashlib.sha256(inputs.replace(bytes(ROOT), b"")).hexdigest()


def passes(build: Path, entry: dict[str, str]) -> bool:
    tidy = ["clang-tidy-22", "-p", str(build), "--quiet", entry["file"]]
    tidy += [f"--extra-arg={flag}" for flag in FLAGS]
    inputs = hash_inputs(tidy, entry)
    if (PASSED / inputs).exists():
        return True
    run = subprocess.run(tidy, env=ENVIRONMENT, capture_output=True, text=True)
    if run.returncode != 0:
        print(run.stdout + run.stderr, flush=True)
        return False
    if hash_inputs(tidy, entry) == inputs:  # A file may have been edited meanwhile.
        (PASSED / inputs).touch()
    return True


def main() -> int:
    build, *units = (Path(argument).resolve() for argument in sys.argv[1:])
    commands = json.loads((build / "compile_commands.json").read_text())
    entries = {Path(entry["file"]).resolve(): entry for entry in commands}
    if unknown := [str(unit) for unit in units if unit not in entries]:
        sys.exit(f"These are not sources of any target: {', '.join(unknown)}")
    # A unit that lists many sources takes long, so it starts early.
    units.sort(key=lambda unit: unit.stat().st_size, reverse=True)
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: passes(build, entries[unit]), units))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
