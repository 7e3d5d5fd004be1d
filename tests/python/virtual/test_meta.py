"""The device "meta": scripts at full size, whose tensors have no values."""

import json
import os
import pickle
import time
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from rankwise.torch import simulate
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

GIB = 2**30
EXAMPLES = Path(__file__).parents[3] / "examples" / "pytorch"


def on_meta(size=1):
    def decorate(test):
        def program():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            test()

        def run():
            simulate(size, program, device="meta")

        return run

    return decorate


def train(model, width, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = model(torch.randn(64, width, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss


def resident_gib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / GIB


@on_meta()
def test_a_model_that_is_made_on_the_host_takes_no_memory_there():
    before = resident_gib()
    model = nn.Sequential(*(nn.Linear(2**14, 2**14) for _ in range(12))).cuda()
    train(model, 2**14)
    assert 60 < torch.cuda.max_memory_allocated() / GIB < 60.1  # Adam holds five copies at once.
    assert resident_gib() < before + 0.5


@on_meta()
def test_each_way_to_look_for_an_overflow_finds_none():
    model = nn.Linear(1024, 1024, device="cuda")
    scaler, optimizer = torch.GradScaler(), torch.optim.AdamW(model.parameters())
    loss = model(torch.randn(64, 1024, device="cuda")).sum()
    scaler.scale(loss).backward()
    gradient = model.weight.grad
    assert torch.isfinite(loss) and not loss.isnan() and loss.item() > 0
    assert gradient.isfinite().all() and not (gradient.isnan() | gradient.isinf()).any()
    large = model(torch.randn(2**15, 1024, device="cuda"))
    assert large.isfinite().all() and large.isnan().float().max().item() == 0
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True) > 0
    assert ((loss - loss) / (loss - loss)).isfinite()
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state[model.weight]["step"] == 1 and scaler.get_scale() == 2**16


@on_meta()
def test_a_router_gives_each_expert_the_same_number_of_tokens():
    tokens = torch.randn(4096, 1024, device="cuda")
    scores = nn.Linear(1024, 8, device="cuda")(tokens).softmax(-1)
    for chosen in (
        scores.topk(2).indices,
        scores.argsort(descending=True)[:, :2],
        scores.multinomial(2),
    ):
        assert torch.bincount(chosen.flatten()).tolist() == [1024] * 8
        assert (chosen[:, 0] != chosen[:, 1]).all()
        rows, _ = torch.where(functional.one_hot(chosen, 8)[..., 3])
        assert tokens[rows].shape == tokens[(chosen == 5).any(-1)].shape == (1024, 1024)
    chosen = scores.repeat(16, 1).argmax(-1)
    counts = torch.zeros(8, device="cuda").index_add_(0, chosen, torch.ones(2**16, device="cuda"))
    assert counts.tolist() == [2**13] * 8


@on_meta()
def test_masks_and_maps_select_their_share_of_the_tokens():
    tokens = torch.randn(8192, 1024, device="cuda")
    assert len(tokens[torch.rand(8192, device="cuda") < 0.25]) == pytest.approx(2048, rel=0.1)
    chosen = nn.Linear(1024, 128, device="cuda")(tokens).topk(8).indices
    assert functional.one_hot(chosen, 128).sum((0, 1)).tolist() == [512] * 128
    gates = torch.zeros(8192, 8, device="cuda").scatter(1, chosen[:, :2] % 8, 1.0)
    assert (gates > 0).sum() == 2 * 8192


@on_meta()
def test_a_truncated_normal_ends_whatever_its_bounds():
    for device, width in (("cuda", 8), ("cuda", 1024), ("cpu", 1024), ("cpu", 8)):
        weight = nn.Linear(width, width, device=device).weight
        nn.init.trunc_normal_(weight, std=0.02, a=-0.04, b=0.04)
    assert weight.abs().max() <= 0.04


@on_meta(2)
def test_data_and_bookkeeping_stay_real():
    data = torch.utils.data.TensorDataset(torch.arange(2.0**20).view(4, -1), torch.arange(4))
    for index, (row, label) in enumerate(torch.utils.data.DataLoader(data)):
        assert row[0, 5] == index * 2**18 + 5 and label.cuda().item() == index
    count = torch.tensor([dist.get_rank() + 1.0], device="cuda")
    dist.all_reduce(count)
    assert count.item() == 3
    group, texts = dist.new_group(backend="nccl"), [None, None]
    dist.all_gather_object(texts, str(dist.get_rank()) * 2**24, group=group)
    assert texts == ["0" * 2**24, "1" * 2**24]


def test_the_first_read_of_a_value_gets_one_notice(capfd):
    def rank_main(reads):
        loss = train(nn.Linear(512, 512, device="cuda"), 512)
        assert torch.arange(4, device="cuda").sum().item() == 6 and loss[None][[0]].is_cuda
        return [loss.item(), loss.tolist(), str(loss)] if reads else None

    simulate(2, lambda: rank_main(False), device="meta")
    assert "stand-ins" not in capfd.readouterr().err
    simulate(2, lambda: rank_main(True), device="meta")
    (notice,) = [line for line in capfd.readouterr().err.splitlines() if "stand-ins" in line]
    assert f"test_meta.py:{rank_main.__code__.co_firstlineno + 3} " in notice


def test_mistakes_are_found_as_with_values():
    def forgets_to_wait(rank):
        gradient = torch.ones(2**28, device=rank)
        work = dist.all_reduce(gradient, async_op=True)
        gradient.mul_(2)
        work.wait()

    with pytest.raises(rankwise.RaceError):
        simulate(2, forgets_to_wait, device="meta")
    with pytest.raises(rankwise.MismatchError):
        simulate(2, lambda r: dist.all_reduce(torch.ones(2**28 + r, device=r)), device="meta")
    with pytest.raises(RuntimeError, match=r"same reduction dim|cannot be multiplied"):
        simulate(1, lambda: torch.ones(999, 99).cuda() @ torch.ones(98, 999).cuda(), device="meta")


@on_meta()
def test_the_clocks_of_python_read_the_simulated_time():
    matrix = torch.empty(2**16, 2**16, dtype=torch.bfloat16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    clocks = (time.time, time.perf_counter, time.monotonic, lambda: time.time_ns() / 1e9)
    before = [clock() for clock in clocks]
    start.record()
    for _ in range(100):
        matrix @ matrix
    end.record()
    assert 0 < time.time() - before[0] < 0.01  # The host runs ahead.
    torch.cuda.synchronize()
    seconds = start.elapsed_time(end) / 1e3
    assert 0.5 < 100 * 2 * 2**48 / seconds / 989e12 < 0.9
    for clock, reading in zip(clocks, before, strict=True):
        assert clock() - reading == pytest.approx(seconds, abs=1e-3)
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:
        pass
    assert pickle.loads(pickle.dumps(time.time)) is time.time


def test_an_operator_without_a_model_is_listed_with_its_share(capfd):
    @torch.library.custom_op("meta_test::blur", mutates_args=(), device_types="cuda")
    def blur(image: torch.Tensor) -> torch.Tensor:
        raise AssertionError("a kernel for CUDA cannot run")

    blur.register_fake(torch.empty_like)
    simulate(1, lambda: blur(torch.empty(2**28, device="cuda")).shape, device="meta")
    assert "100.0%  meta_test::blur" in capfd.readouterr().err


def test_a_checkpoint_without_values_replaces_no_real_one(tmp_path, capfd):
    for name in ("last.pt", "old.pt", "latest"):
        (tmp_path / name).write_text("real")

    def rank_main():
        state = nn.Linear(2**14, 2**14, device="cuda").state_dict()
        torch.save(state, tmp_path / "new.tmp")
        assert (tmp_path / "new.tmp").stat().st_blocks * 512 < 2**24
        os.replace(tmp_path / "new.tmp", tmp_path / "last.pt")
        torch.save(state, tmp_path / "new.pt")
        assert torch.load(tmp_path / "new.pt", "cpu", mmap=True)["weight"].shape == (2**14, 2**14)
        (tmp_path / "old.pt").unlink()
        (tmp_path / "latest").write_text("new.pt")
        (tmp_path / "log.txt").write_text("log")

    simulate(1, rank_main, device="meta")
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"last.pt": "real", "old.pt": "real", "latest": "real", "log.txt": "log"}
    assert "saved tensors that have no values" in capfd.readouterr().err
    simulate(1, lambda: torch.save(torch.ones(3), tmp_path / "last.pt"), device="meta")
    assert torch.load(tmp_path / "last.pt").sum() == 3


def test_a_binary_file_comes_back_however_it_was_replaced(tmp_path):
    def rank_main():
        with open(tmp_path / "new.tmp", "xb") as file:
            file.write(b"\0 stand-ins")
        os.replace(tmp_path / "new.tmp", tmp_path / "weights")

    (tmp_path / "weights").write_bytes(b"\0 real")
    simulate(1, rank_main, device="meta")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"\0 real"]


def test_one_played_rank_can_save_its_shards(tmp_path):
    def rank_main():
        model = fully_shard(nn.Linear(2**14, 2**13, device="cuda"))
        return list(checkpoint.save(model.state_dict(), checkpoint_id=tmp_path).state_dict_metadata)

    assert simulate(8, rank_main, device="meta", config={"sim": {"play": [0]}}) == [
        ["weight", "bias"]
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_one_played_rank_predicts_what_all_ranks_do(wrapper):
    def rank_main():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(3)))
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        for module in (*model, model) if wrapper == "fsdp" else ():
            fully_shard(module)
        train(model, 4096)
        ranks = torch.ones((), device="cuda")
        dist.all_reduce(ranks)
        return ranks.item(), rankwise.torch.now(), torch.cuda.max_memory_reserved()

    config = {"sim": {"ranks_per_node": 2}}
    expected = simulate(4, rank_main, device="meta", config=config)[3]
    config["sim"]["play"] = [3]
    (played,) = simulate(4, rank_main, device="meta", config=config)
    assert played == pytest.approx(expected, rel=0.01) and played[0] == 4


def test_a_transfer_to_a_rank_that_is_not_played_names_that_rank():
    config = {"device": "meta", "sim": {"play": [0]}}
    with pytest.raises(rankwise.UsageError, match="rank 5"):
        simulate(8, lambda: dist.send(torch.ones(2**20, device="cuda"), 5), config=config)
    with pytest.raises(rankwise.UsageError, match="add rank 3"):
        simulate(8, lambda: dist.broadcast_object_list([None], 3), config=config)
    with pytest.raises(rankwise.UsageError, match="all members of its group to be played"):
        simulate(8, lambda: dist.recv(torch.ones(1)), config=config)


def test_the_summary_has_the_figures_of_the_scripts_own_log(python, tmp_path):
    summary = tmp_path / "summary.json"
    options = ["-n", 1024, "--device", "meta", "--cluster", "h200", "--play", "0,1023"]
    script = [EXAMPLES / "llama.py", "--layers", 2]
    run = python("-m", "rankwise", "simulate", *options, "--summary", summary, *script)
    assert run.returncode == 0, run.stderr
    figures = json.loads(summary.read_text())
    assert f"{figures['step_s']:.2f}" == f"{float(run.stdout.split()[-4]):.2f}"
    assert run.stdout.endswith(f"{figures['allocated_gib']:.1f} GiB\n")
    assert figures["allocated_gib"] < figures["reserved_gib"] < 141


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"play": [8], "device": "meta"}, "no rank 8 to play"),
        ({"play": [0], "device": "virtual"}, 'only the device "meta"'),
        ({"play": [0], "device": "meta", "spawns": True}, "starts its ranks itself"),
        ({"compare": 1, "device": "meta"}, "needs values"),
        ({"times_steps": True}, "a summary needs"),
        ({"cluster": "h1000"}, "h1000"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    from rankwise.torch._sim._simulation import Simulation

    with pytest.raises(rankwise.ConfigError, match=message):
        Simulation(8, None, **options)
