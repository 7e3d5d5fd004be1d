"""Every case, on the simulator and on TCP, and the calls on NCCL on the test double."""

import os
from pathlib import Path

import collectives
import pytest
import staging
import torch
import training
import transfers
from rankwise.torch import simulate


def name_of(case):
    return case.__name__


@pytest.fixture(scope="module")
def real(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    done = torchrun(4, Path(__file__).with_name("under_torchrun.py"), folder)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


def flat(results):
    """Texts and None stand apart, as assert_close takes no texts."""
    if isinstance(results, list | tuple):
        return [leaf for result in results for leaf in flat(result)]
    return [torch.tensor(list(repr(results).encode())) if not torch.is_tensor(results) else results]


@pytest.mark.parametrize("case", collectives.LIKE_GLOO, ids=name_of)
def test_both_give_what_gloo_gives(case, real):
    gloo, tcp = (
        [rank[backend, name_of(case)] for rank in real] for backend in ("gloo", "rankwise")
    )
    for ours in (simulate(4, case), tcp):
        torch.testing.assert_close(flat(ours), flat(gloo), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", collectives.BY_HAND + staging.CASES + transfers.CASES + training.CASES, ids=name_of
)
def test_cases_that_check_themselves(case, real):
    assert simulate(4, case) == [rank["rankwise", name_of(case)] for rank in real]


@pytest.mark.parametrize("case", training.CASES, ids=name_of)
def test_training_on_virtual_gpus(case):
    def program(rank, size):
        torch.cuda.set_device(rank)
        with torch.device("cuda", rank):
            case(rank, size)

    simulate(4, program, device="virtual")


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_every_byte_of_a_float8_moves_unchanged(device):
    def program(rank):
        own = torch.arange(256, device="cpu" if device == "cpu" else f"cuda:{rank}").byte()
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            data = (own if rank == 0 else torch.zeros_like(own)).view(dtype).view(16, 16)
            for view in (data, data.T):
                (torch.distributed.irecv if rank else torch.distributed.isend)(
                    view, 1 - rank
                ).wait()
                assert torch.equal(data.view(torch.uint8).flatten(), own)

    simulate(2, program, device=device)


@pytest.mark.skipif("PYTHON_ON_DOUBLE" not in os.environ, reason="scripts/test-python builds it")
def test_cuda_tensors_on_the_double(python, tmp_path):
    done = python(Path(__file__).with_name("on_double.py"), tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_mismatch_on_tcp_names_the_lines_and_a_crash_its_rank(torchrun, tmp_path):
    (tmp_path / "job.py").write_text(
        """import os, torch, torch.distributed as dist, rankwise.torch
def attempt(work):
    dist.init_process_group("rankwise")
    try:
        try:
            work(dist.get_rank())
        except rankwise.Error as error:
            open(f"errors{dist.get_rank()}", "a").write(f"{type(error).__name__} {error}\\n")
        finally:
            dist.destroy_process_group()
    except (ZeroDivisionError, SystemExit):
        pass
attempt(lambda rank: dist.all_reduce(torch.ones(2 + rank)))
attempt(lambda rank: dist.barrier() if rank == 0 else 1 / 0)
attempt(lambda rank: dist.barrier() if rank == 0 else exit("bad data"))
dist.init_process_group("rankwise")
dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)  # The exit waits for it.
"""
    )
    done = torchrun(2, "job.py", cwd=tmp_path)
    assert done.returncode == 1 and "float32[2]  job.py:17" in done.stderr, done.stderr
    errors = (tmp_path / "errors0").read_text()
    assert errors.startswith("MismatchError") and "job.py:13" in errors
    assert "PeerError rank 1 failed: ZeroDivisionError" in errors
    assert "PeerError rank 1 failed: SystemExit: bad data" in errors
