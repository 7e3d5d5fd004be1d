"""Two ranks that touch one path."""

import contextlib
import fcntl
import os
import shutil
import time
from pathlib import Path

import filelock
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from findings import finding, line_of, passes

FILE = Path("folder/file")
TENSORS = {"weight": torch.ones(2)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FILE.parent.mkdir()
    FILE.touch()


def publish(path):
    Path(f"new{dist.get_rank()}").write_text("text")
    os.replace(f"new{dist.get_rank()}", path)


def read():
    return FILE.read_bytes()


def write():
    FILE.write_text("text")


def merge():
    Path("folder/part0").write_text("text")
    return [part.read_text() for part in Path("folder").glob("part*")]


PAIRS = {
    "open": (write, read),
    "two writers": (write, write),
    "torch": (lambda: torch.save(TENSORS, FILE), lambda: torch.load(FILE)),
    "safetensors": (
        lambda: safetensors.torch.save_file(TENSORS, FILE),
        lambda: safetensors.torch.load_file(FILE),
    ),
    "rename into place": (lambda: publish(FILE), read),
    "rename into place, and look first": (lambda: publish(FILE), lambda: FILE.exists() and read()),
    "rename": (read, lambda: FILE.rename("other")),
    "remove": (read, lambda: os.remove(FILE)),
    "remove the folder": (read, lambda: shutil.rmtree("folder")),
    "rename the folder": (write, lambda: os.rename("folder", "other")),
    "through a link": (write, lambda: (os.symlink(FILE, "link"), Path("link").read_text())),
    "find it": (lambda: Path("late").write_text("text"), lambda: os.path.exists("late")),
    "list and merge": (merge, lambda: Path("folder/part1").write_text("text")),
    "look for it": (lambda: os.path.exists("late"), lambda: Path("late").write_text("text")),
}


def in_turn(first, second, between):
    """A pipe puts the two in order, so that the run goes well. The simulator does not see it."""
    reader, writer = os.pipe()

    def program(rank):
        if rank == 0:
            first()
            os.write(writer, b"1")
        between(rank)
        if rank == 1:
            os.read(reader, 1)
            second()

    return program


@pytest.mark.parametrize("pair", PAIRS)
def test_a_race_is_reported_although_the_run_went_well(pair):
    text = finding(2, in_turn(*PAIRS[pair], lambda _: None))
    assert text.startswith("file race: ranks 0 and 1") and text.count("test_file_races.py:") > 0


@pytest.mark.parametrize("pair", PAIRS)
def test_a_barrier_orders_the_two(pair):
    assert passes(2, in_turn(*PAIRS[pair], lambda _: dist.barrier()))


def through_store(rank):
    store = dist.distributed_c10d._get_default_store()
    store.get("done") if rank else store.set("done", "")


def through_marker(rank):
    if rank == 0:
        Path("done").touch()
    while not os.path.exists("done"):
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("between", "orders"),
    [
        (lambda _: dist.broadcast(torch.ones(1), 0), True),
        (lambda _: dist.broadcast(torch.ones(1), 1), False),
        (lambda _: dist.reduce(torch.ones(1), 1), True),
        (lambda _: dist.reduce(torch.ones(1), 0), False),
        (lambda rank: (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank), True),
        (lambda rank: (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank), False),
        (lambda _: dist.barrier(async_op=True).wait(), True),
        (through_store, True),
        (through_marker, True),
    ],
)
def test_a_call_orders_only_what_every_backend_must(between, orders):
    program = in_turn(write, read, between)
    assert passes(2, program) if orders else line_of(read, "read_bytes") in finding(2, program)


def test_a_marker_that_is_left_from_an_earlier_run_orders_nothing():
    Path("done").touch()
    assert line_of(read, "read_bytes") in finding(2, in_turn(write, read, through_marker))


def test_a_file_that_is_closed_after_the_barrier():
    def program(rank):
        with open(FILE if rank == 0 else os.devnull, "w") as file:
            file.write("text")
            dist.barrier()
        read()

    assert line_of(program, "open") in finding(2, program)


def log():
    os.makedirs("logs", exist_ok=True)
    with open("logs/all", "a") as file:
        file.write("line\n")


def download_once():
    with filelock.FileLock("data.lock"):
        if not os.path.exists("data"):
            Path("data").write_text("text")
    Path("data").read_text()


def lock_the_file_itself():
    with open(FILE, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write("text")


def lock_by_a_folder():
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir("held")
            break
    write()
    os.rmdir("held")


def cache():
    try:
        Path("cache").read_text()
    except FileNotFoundError:
        publish("cache")


def writes_byte_code():
    Path("module.pyc.1234").write_bytes(b"")


def downloads():
    def hf_hub_download():
        Path("CACHEDIR.TAG").write_text("text")

    hf_hub_download()


def own_files(rank):
    Path(f"rank{rank}").write_text(FILE.read_text())


@pytest.mark.parametrize(
    "program",
    [
        log,
        download_once,
        lock_the_file_itself,
        lock_by_a_folder,
        cache,
        writes_byte_code,
        downloads,
        own_files,
    ],
)
def test_right_uses(program):
    assert passes(3, program)


def test_paths_that_race_at_one_line_make_one_finding_and_can_be_ignored():
    def program():
        for name in ("a.log", "b.log", "c.txt"):
            Path(name).write_text("text")

    assert "likewise  b.log, c.txt" in finding(2, program)
    assert 'touch "c.txt"' in finding(2, program, ignore=["file-race:*.log"])
