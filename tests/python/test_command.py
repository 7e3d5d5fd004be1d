"""`python -m rankwise simulate`, in processes of its own."""

import gzip
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "pytorch"


@pytest.fixture
def command(python, tmp_path):
    def run(*arguments, files, **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        folders = [str(tmp_path / "site-packages"), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        line = ["-m", "rankwise", "simulate", *arguments]
        return python(*line, cwd=tmp_path, env=environment, **options)

    return run


START = """import os, signal, sys, torch, torch.distributed as dist
dist.init_process_group(); rank = dist.get_rank()
"""


def test_a_script_its_modules_and_packages_are_each_ranks_own(command):
    reads_rank = "import os\nRANK = int(dict(os.environ)['RANK'])\n"
    files = {
        "job/train.py": """import atexit, sys, torch.distributed as dist
dist.init_process_group("nccl")
import helper, package
class Mine: pass
objects = [None] * dist.get_world_size()
dist.all_gather_object(objects, Mine())
assert all(type(one) is Mine for one in objects)
if dist.get_rank() > 0: breakpoint()
dist.barrier()
atexit.register(lambda: print("ranks", dist.get_rank(), helper.RANK, package.RANK, sys.argv[1:]))
sys.exit(0)
""",
        "job/helper.py": reads_rank + "import torch.distributed as dist\ndist.barrier()\n",
        "site-packages/package.py": reads_rank,
        "world.json": '{"backend": "nccl", "world_size": 3}',
    }
    line = ["--config", "world.json", "job/train.py", "-n", "5"]
    done = command(*line, files=files, input="p 100 + helper.RANK\nc\n" * 2)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall("ranks .*", done.stdout)) == [
        f"ranks {r} {r} {r} ['-n', '5']" for r in range(3)
    ]
    assert sorted(re.findall(r"\(Pdb\) (\d+)", done.stdout)) == ["101", "102"]
    assert "predicted time" in done.stderr


def test_the_last_wait_for_the_gpu_is_shown_at_the_last_line(command, tmp_path):
    script = START + "dist.all_reduce(torch.ones(8, device=rank))\nprint('done')\n"
    files = {"job.py": script, "world.json": '{"trace": "trace.json", "device": "virtual"}'}
    done = command("-n", "2", "--config", "world.json", "job.py", files=files)
    assert done.returncode == 0, done.stderr
    trace = (tmp_path / "trace.json").read_text()
    assert re.findall(r'"wait for the GPU".*?"site":"(.*?)"', trace) == ["job.py:4"] * 2


def test_output_is_marked_by_rank(command):
    script = START + "print('one\\ntwo'); os.system('echo three >&2'); print(end='four')"
    done = command("-n", "2", "--label", "-m", "job", files={"job.py": script})
    for rank in range(2):
        assert re.findall(rf"\[rank {rank}\] (\w+)", done.stdout) == ["one", "two", "four"]
        assert f"[rank {rank}] three\n" in done.stderr


SPAWNS = """import torch, torch.distributed as dist, torch.multiprocessing as mp
def main(rank, size):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=size)
    total = torch.ones(2 + rank * (size == 2), device=rank)
    dist.all_reduce(total)
    print(total)
    dist.destroy_process_group()
if __name__ == "__main__":
    mp.spawn(main, (torch.cuda.device_count(),), torch.cuda.device_count())
    mp.start_processes(main, (2,), 2, start_method="fork")
"""


def test_the_processes_that_a_script_starts_are_ranks(command):
    done = command("-n", "3", "--device", "virtual", "--spawns", "job.py", files={"job.py": SPAWNS})
    assert sorted(done.stdout.splitlines()) == [
        f"tensor([3., 3.], device='cuda:{rank}')" for rank in range(3)
    ], done.stderr
    assert done.returncode == 1 and re.search("^rankwise: .*MismatchError", done.stderr, re.M)


def test_a_script_that_starts_ranks_is_told_of_the_flag(command):
    done = command("-n", "1", "--device", "virtual", "job.py", files={"job.py": SPAWNS})
    assert done.returncode == 1 and "--spawns" in done.stderr and "job.py:3" in done.stderr


@pytest.mark.parametrize(
    ("ranks", "says"), [("0, 0", "two processes have called"), ("0,", "rank 1 failed: no process")]
)
def test_a_spawned_rank_that_is_missing_is_named(command, ranks, says):
    script = f"""import torch.distributed as dist, torch.multiprocessing as mp
def main(number):
    dist.init_process_group("gloo", rank=[{ranks}][number], world_size=2)
mp.start_processes(main, nprocs=len([{ranks}]), start_method="fork")
"""
    config = '{"timeout": "100ms"}' if ranks == "0," else "{}"
    line = "-n", "2", "--spawns", "--config", "world.json", "job.py"
    done = command(*line, files={"job.py": script, "world.json": config})
    assert done.returncode == 1 and says in done.stderr, done.stderr


def test_the_files_that_a_script_leaves_open_are_closed(command, tmp_path):
    script = START + "import gzip; log = gzip.open(f'{rank}.gz', 'wt'); log.write('all of it')"
    assert command("-n", "2", "job.py", files={"job.py": script}).returncode == 0
    assert gzip.decompress((tmp_path / "1.gz").read_bytes()) == b"all of it"


def test_a_script_that_finds_no_gpu_is_told_of_the_flag(command):
    done = command("-n", "2", "job.py", files={"job.py": "import sys; sys.exit()"})
    assert done.returncode == 1
    assert "nothing was simulated" in done.stderr and "--device virtual" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_the_simulator(tmp_path, number):
    (tmp_path / "job.py").write_text(
        START
        + """signal.signal(signal.SIGTERM, lambda *_: (dist.barrier(), print("saved"), sys.exit()))
if os.fork() == 0:
    signal.pause()
os.write(1, b"ready\\n")  # A signal within print() would make the handler re-enter its buffer.
while True: sys.version_info < (3, 13) or repr(0)  # From 3.13 on, a bare loop handles no signal.
"""
    )
    line = [sys.executable, "-m", "rankwise", "simulate", "-n", "2", tmp_path / "job.py"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        parent.send_signal(number)
        # The pipe ends only when the last process that has it has ended.
        assert parent.stdout.read() == ("saved\n" * 2 if number == signal.SIGTERM else "")


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        (
            "dist.recv(torch.ones(1), 1 - rank)",
            1,
            r"\Arankwise: rankwise.DeadlockError: .*job.py:3",
        ),
        ("1 / (1 - rank)", 1, r'\ATraceback[^\n]*\n  File "[^"]*job.py", line 3.*on rank 1'),
        ("raise SystemExit(7 * rank)", 7, r"\Arankwise: the script called exit\(7\).*rank 1"),
    ],
)
def test_a_failure_is_one_message(command, body, status, says):
    done = command("-n", "2", "job.py", files={"job.py": START + body})
    assert done.returncode == status and re.search(says, done.stderr, re.DOTALL), done.stderr


DRIFTS = """import torch, torch.distributed as dist, torch.multiprocessing as mp
def main(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model.module(torch.ones(2) * rank).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    open("log", "w").close()
    if rank == 0:
        dist.barrier()
    dist.all_reduce(torch.ones(1))
mp.start_processes(main, (), 2, start_method="fork")
"""


def test_spawned_ranks_are_checked_and_the_flags_reach_the_checks(command):
    done = command(
        "--spawns", "--strict", "--ignore", "drift:*.bias", "job.py", files={"job.py": DRIFTS}
    )
    assert done.returncode == 1 and "rankwise: warning: file race" in done.stderr
    assert 'rankwise.TrainingError: replicas drift apart: "model.weight"' in done.stderr
    assert "paths parted at job.py:8" in done.stderr


def test_the_gallery_shows_what_each_mistake_gives(python):
    root = Path(__file__).parents[2]
    done = python(root / "examples" / "pytorch" / "mistakes.py")
    assert done.stdout == (root / "docs" / "gallery-pytorch.md").read_text(), done.stderr
    assert done.stdout.count("```text") == 10


def test_the_gpu_check_passes_on_the_host(python):
    script = Path(__file__).with_name("on_device.py")
    done = python("-m", "rankwise", "simulate", "-n", "4", script, "cpu")
    assert done.stdout.count("passed on cpu") == 4, done.stderr


@pytest.mark.parametrize("options", [("-n", "4"), ("-n", "2", "--device", "virtual")], ids=" ".join)
def test_distilgpt2_under_fsdp2_has_the_losses_of_one_process(python, options):
    done = python(
        "-m", "rankwise", "simulate", "--strict", *options, EXAMPLES / "finetune.py", "--check"
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines()[-1].startswith("rankwise: predicted time")
    pairs = [(float(a), float(b)) for a, b in re.findall(r"loss (\S+) +alone (\S+)", done.stdout)]
    assert len(pairs) == 3 and pairs[-1][0] < pairs[0][0]
    assert all(sharded == pytest.approx(alone, rel=1e-4) for sharded, alone in pairs)
