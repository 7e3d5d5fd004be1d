"""Each simulated rank is a process, as it is under torchrun."""

import atexit
import ctypes
import io
import logging
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import rankwise
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from rankwise.torch import simulate
from torch.distributed import init_process_group
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DataLoader


def draws():
    return random.random(), numpy.random.rand(), torch.rand(1).item()


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def test_results_come_in_rank_order_whatever_fn_takes():
    assert simulate(3, dist.get_rank) == [0, 1, 2]
    assert simulate(2, lambda rank: rank) == [0, 1]
    assert simulate(1, lambda rank, size, more=5: (rank, size, more)) == [(0, 1, 5)]


def test_each_has_its_random_state():
    def program(rank):
        unseeded = draws()
        seed_all(rank)
        dist.barrier()
        return unseeded, draws()

    results = simulate(3, program)
    assert len({x for unseeded, _ in results for x in unseeded}) == 9
    assert results == simulate(3, program) != simulate(3, program, config={"seed": 1})
    for rank in range(3):
        seed_all(rank)
        assert results[rank][1] == draws()


def test_each_has_its_settings_and_the_process_gets_its_own_back(tmp_path):
    def settings():
        return (
            os.environ.get("OWN"),
            os.getcwd(),
            sys.stdout,
            sys.argv[-1],
            torch.get_default_dtype(),
            logging.root.level,
            logging.getLogger("job").handlers[:],
        )

    def program(rank):
        first = settings()
        if rank == 1:
            os.environ["OWN"] = "1"
            os.chdir(tmp_path)
            sys.stdout = io.StringIO()
            sys.argv.append("more")
            torch.set_default_dtype(torch.float64)
            logging.root.setLevel(7)
            logging.getLogger("job").addHandler(logging.NullHandler())
            signal.signal(signal.SIGTERM, print)
        own = settings()
        dist.barrier()
        assert settings() == own
        return [a != b for a, b in zip(own, first, strict=True)]

    before, state = settings(), (random.getstate(), time.sleep, sys.excepthook, dict(os.environ))
    assert simulate(2, program) == [[False] * 7, [True] * 7]
    assert (settings(), dist.is_initialized()) == (before, False)
    assert state == (random.getstate(), time.sleep, sys.excepthook, dict(os.environ))


def test_threads_and_children_have_their_ranks_state():
    def program(rank):
        torch.manual_seed(rank)
        dist.barrier()
        with ThreadPoolExecutor() as pool:
            seen = pool.submit(lambda: (dist.get_rank(), torch.rand(1).item())).result()
        child = subprocess.check_output("echo $RANK $LOCAL_RANK $WORLD_SIZE", shell=True)
        return seen, child.decode().split()

    def first_draw(seed):
        return torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()

    assert simulate(4, program, config={"sim": {"ranks_per_node": 2}}) == [
        ((r, first_draw(r)), [str(r), str(r % 2), "4"]) for r in range(4)
    ]


def test_a_ranks_thread_may_make_calls():
    def program(rank):
        total = torch.tensor(rank)
        with ThreadPoolExecutor() as pool:
            pool.submit(dist.all_reduce, total).result()
        return total.item()

    assert simulate(3, program) == [3] * 3


def test_a_save_by_one_rank_is_a_deadlock(tmp_path):
    def program(rank):
        if rank == 0:
            checkpoint.async_save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
        dist.barrier()

    with pytest.raises(
        rankwise.DeadlockError, match=r"async_save.*test_processes.py|test_processes.py.*async_save"
    ):
        simulate(2, program)


def test_training_goes_on_during_a_slow_save(tmp_path):
    class SlowWriter(checkpoint.FileSystemWriter):
        def write_data(self, *arguments):
            if dist.get_rank() == 0:
                has_trained.wait()
            return super().write_data(*arguments)

    def program():
        weight = torch.ones(2)
        saved = checkpoint.async_save({"weight": weight}, storage_writer=SlowWriter(tmp_path))
        dist.all_reduce(weight)
        has_trained.set()
        saved.result()
        checkpoint.load({"weight": weight}, checkpoint_id=tmp_path)
        return weight.tolist()

    has_trained = threading.Event()
    assert simulate(2, program, config={"sim": {"stuck_after": "200ms"}}) == [[1, 1]] * 2


def test_a_quick_save_takes_the_same_time_in_every_run(tmp_path):
    def program():
        checkpoint.async_save({"weight": torch.ones(2)}, checkpoint_id=tmp_path).result()
        dist.barrier()
        return rankwise.torch.now()

    assert simulate(3, program) == simulate(3, program)


@pytest.mark.parametrize("backend", ["gloo", "nccl", "cpu:gloo,cuda:nccl", "mpi", None])
def test_any_backend_may_be_named(backend):
    def program(rank):
        torch.cuda.set_device(rank)
        init_process_group(backend, device_id=torch.device("cuda", rank))
        total = torch.tensor(rank)
        dist.all_reduce(total, group=dist.new_group())
        return total.item(), dist.get_backend()

    assert simulate(3, program) == [(3, backend or "rankwise")] * 3


def test_a_rank_that_claims_to_be_another_is_refused():
    with pytest.raises(
        rankwise.UsageError, match="rank 1 of 2 called init_process_group as rank 0"
    ):
        simulate(2, lambda: dist.init_process_group("gloo", rank=0, world_size=2))


def test_waits_for_a_store_or_a_file_let_the_others_run(tmp_path):
    def program(rank):
        pair = dist.new_group([0, 1])
        store = dist.TCPStore("localhost", 1234, 4, rank == 0)
        if rank < 2:
            dist.all_reduce(torch.ones(100), group=pair)
            store.set("key", "value")
            (tmp_path / "flag").touch()
        while rank == 2 and not (tmp_path / "flag").exists():
            time.sleep(0.001)
        dist.PrefixStore("other", store).add("count", 1)
        while store.add("other/count", 0) < 4:
            pass
        return store.get("key")

    assert simulate(4, program) == [b"value"] * 4
    with pytest.raises(rankwise.TimeoutError, match=r"no rank set .*never"):
        simulate(2, lambda: dist.distributed_c10d._get_default_store().get("never"))


def test_the_order_of_a_stores_uses_does_not_depend_on_the_system():
    def tickets(busy):
        def program(rank):
            store = dist.TCPStore("localhost", 1234, 4, rank == 0)
            sum(range(1_000_000 * (rank == busy)))
            store.set("last", str(rank))
            return store.add("ticket", 1), store.get("last"), rankwise.torch.now()

        return simulate(4, program)

    assert tickets(0) == tickets(1) == tickets(3)


def test_a_rank_that_waits_outside_a_call_is_named(capfd):
    def notices():
        return Path("/proc/self/fd/2").read_text().count("still waiting for rank 1,")

    def program(rank):
        before = notices()
        while rank == 1 and notices() == before:
            os.sched_yield()

    simulate(2, program, config={"sim": {"stuck_after": "50ms"}})
    assert "rank 1, in the program's own code" in capfd.readouterr().err


def test_a_data_loaders_workers_belong_to_their_rank():
    def collate(_):
        time.sleep(0)
        return os.environ["RANK"], dist.get_rank()

    def program():
        seen = []
        for item in DataLoader(
            range(2), num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        ):
            dist.barrier()
            seen.append(tuple(item))
        return seen

    assert simulate(2, program) == [[("0", 0)] * 2, [("1", 1)] * 2]


def test_a_rank_may_remove_its_working_folder():
    def program():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
        dist.barrier()

    before = os.getcwd()
    simulate(2, program)
    assert os.getcwd() == before


def test_a_pickled_dtensor_serves_in_a_later_run():
    def make():
        return distribute_tensor(torch.arange(3.0), dist.init_device_mesh("cpu", (2,)), [Shard(0)])

    stored = simulate(2, lambda: pickle.dumps(make()))
    sums = simulate(2, lambda rank: (make() + pickle.loads(stored[rank])).full_tensor().tolist())
    assert sums == [[0, 2, 4]] * 2


def test_an_interrupt_ends_the_ranks(tmp_path):
    def program(rank):
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if rank == 0:
            os.kill(os.getppid(), signal.SIGINT)
        while True:
            dist.barrier()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    with pytest.raises(KeyboardInterrupt):
        simulate(2, program)
    signal.signal(signal.SIGINT, before)
    assert [Path("/proc", file.name).exists() for file in tmp_path.iterdir()] == [False] * 2
    assert simulate(2, dist.get_rank) == [0, 1]


def test_a_rank_ends_as_a_process_does(tmp_path):
    def program(rank):
        atexit.register(lambda: (tmp_path / f"exit{dist.get_rank()}").touch())
        sys.left_open = open(tmp_path / f"log{rank}", "w")  # noqa: SIM115
        sys.left_open.write("all of it")
        sys.folder = tempfile.TemporaryDirectory(dir=tmp_path)

    with tempfile.TemporaryDirectory() as parents:
        simulate(2, program)
        assert os.path.exists(parents)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["exit0", "exit1", "log0", "log1"]
    assert (tmp_path / "log1").read_text() == "all of it"


@pytest.mark.parametrize(
    ("crash", "says"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
)
def test_a_rank_that_crashes_is_named(crash, says):
    with pytest.raises(rankwise.PeerError, match=f"rank 2 failed: its process {says}") as caught:
        simulate(3, lambda rank: crash() if rank == 2 else dist.barrier())
    assert caught.value.ranks == [2]


def test_a_failure_ends_a_rank_that_makes_no_more_calls():
    with pytest.raises(ZeroDivisionError):
        config = {"sim": {"stuck_after": "100ms"}}
        simulate(2, lambda rank: 1 / 0 if rank == 1 else signal.pause(), config=config)


def test_a_signal_handler_runs_and_may_make_calls():
    def program(rank):
        total = torch.tensor(rank + 1)
        signal.signal(signal.SIGUSR1, lambda *_: dist.all_reduce(total))
        signal.raise_signal(signal.SIGUSR1)
        return total.item()

    assert simulate(2, program) == [3, 3]


def test_a_signal_from_outside_is_handled_by_the_next_call():
    def program():
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
        ctypes.CDLL(None)["raise"](signal.SIGUSR1)  # Unlike raise_signal(), it runs no handler.
        dist.barrier()
        return len(handled)

    assert simulate(2, program) == [1, 1]


def test_ranks_compute_in_parallel_after_the_parent_has():
    def compute():
        torch.set_num_threads(2)
        weights = torch.ones(512, 512, requires_grad=True)
        (weights @ weights).exp2().clamp(max=1).sum().backward()
        return (weights @ weights).sum().item()

    threads = torch.get_num_threads()
    expected = compute()
    assert simulate(2, compute) == [expected] * 2
    torch.set_num_threads(threads)


def test_each_rank_has_its_own_profile():
    def program(rank):
        with torch.profiler.profile() as profile:
            dist.barrier()
            for _ in range(rank + 1):
                torch.ones(2).sin()
            dist.barrier()
        return sum(event.name == "aten::sin" for event in profile.events())

    assert simulate(2, program) == [1, 2]


def test_code_is_compiled():
    def program(rank):
        graphs = []
        function = torch.compile(lambda x: x + rank, backend=lambda g, _: graphs.append(g) or g)
        return function(torch.ones(1)).item(), len(graphs)

    assert simulate(2, program) == [(1, 1), (2, 1)]


def test_results_and_exceptions_may_have_the_tests_own_classes():
    class Mine(Exception):
        def __init__(self, step, *, loss):
            super().__init__(f"at step {step}")
            self.loss = loss

    def fail():
        raise Mine(3, loss=2.5)

    assert [type(result) for result in simulate(2, lambda: Mine(1, loss=0))] == [Mine] * 2
    with pytest.raises(Mine, match="at step 3") as caught:
        simulate(2, fail)
    assert caught.value.loss == 2.5 and "in fail" in str(caught.value.__cause__)
    with pytest.raises(pytest.fail.Exception, match="on purpose"):
        simulate(2, lambda: pytest.fail("on purpose"))
    with pytest.raises(rankwise.UsageError, match="must be pickled"):
        simulate(2, lambda: threading.Lock())


def test_output_reaches_a_stream_that_only_the_parent_has(capsys):
    simulate(2, lambda rank: print("from", rank))
    assert sorted(capsys.readouterr().out.splitlines()) == ["from 0", "from 1"]
