"""What each simulated rank has for itself."""

import atexit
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

import numpy
import pytest
import rankwise
import torch
import torch.distributed as dist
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
        return [a != b for a, b in zip(own, before, strict=True)]

    before, state = settings(), (random.getstate(), time.sleep, sys.excepthook, dict(os.environ))
    assert simulate(2, program) == [[False] * 7, [True] * 7]
    assert (settings(), dist.is_initialized()) == (before, False)
    assert state == (random.getstate(), time.sleep, sys.excepthook, dict(os.environ))


def test_threads_and_children_see_their_ranks_variables():
    def program(rank):
        def look():
            may_look.wait()
            seen.append((os.environ["RANK"], dist.get_rank()))

        seen, may_look = [], events[rank]
        threads[rank] = threading.Thread(target=look)
        threads[rank].start()
        dist.barrier()
        events[3 - rank].set()  # So that thread looks while this rank has the turn.
        threads[3 - rank].join()
        dist.barrier()
        child = subprocess.check_output("echo $RANK $LOCAL_RANK $WORLD_SIZE", shell=True)
        return seen, child.decode().split()

    events, threads = [threading.Event() for _ in range(4)], {}
    assert simulate(4, program, config={"sim": {"ranks_per_node": 2}}) == [
        ([(str(r), r)], [str(r), str(r % 2), "4"]) for r in range(4)
    ]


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


def test_a_rank_that_keeps_the_turn_is_named(monkeypatch):
    class Notices:
        def write(self, text):
            if "test_isolation.py" in text:
                named.set()

        def flush(self):
            pass

    named = threading.Event()
    monkeypatch.setattr(sys, "__stderr__", Notices())
    assert all(simulate(2, lambda: named.wait(60), config={"sim": {"stuck_after": "50ms"}}))


def test_a_data_loaders_workers_belong_to_their_rank():
    def collate(_):
        time.sleep(0)
        return os.environ["RANK"], dist.get_rank()

    def program():
        seen = []
        for item in DataLoader(range(2), num_workers=1, collate_fn=collate):
            dist.barrier()
            seen.append(tuple(item))
        return seen

    assert simulate(2, program) == [[("0", 0)] * 2, [("1", 1)] * 2]


def test_a_shared_package_gives_each_its_own_submodule(tmp_path, monkeypatch):
    def program():
        from shared_parent import child

        dist.barrier()
        return child.RANK, shared_parent.child.RANK

    (tmp_path / "shared_parent").mkdir()
    (tmp_path / "shared_parent/__init__.py").touch()
    (tmp_path / "shared_parent/child.py").write_text("import os\nRANK = os.environ['RANK']")
    monkeypatch.syspath_prepend(tmp_path)
    import shared_parent

    assert simulate(3, program) == [(r, r) for r in "012"]
    assert not hasattr(shared_parent, "child")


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


def test_an_interrupt_unwinds_the_ranks():
    def program(rank):
        if rank == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            dist.barrier()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    with pytest.raises(KeyboardInterrupt):
        simulate(2, program)
    signal.signal(signal.SIGINT, before)
    assert simulate(2, dist.get_rank) == [0, 1]


def test_a_rank_takes_back_an_exit_call_and_keeps_its_anomaly_mode():
    called = []

    def program(rank):
        call = atexit.register(lambda: called.append(rank))
        if rank == 0:
            atexit.unregister(call)
        with torch.autograd.set_detect_anomaly(True, check_nan=rank == 0):
            dist.barrier()
            return torch.is_anomaly_check_nan_enabled()

    assert simulate(2, program) == [True, False]
    assert called == [1]
