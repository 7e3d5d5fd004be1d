"""The time and the memory of PyTorch's programs on a virtual GPU."""

import json
import random
import re

import pytest
import torch
from rankwise.torch import now, simulate
from rankwise.torch._virtual._allocation._allocator import MIB, Allocator
from torch import nn
from torch.nn import functional


def on_one_gpu(program, device="meta", cluster="h100"):
    return simulate(1, program, device=device, config={"sim": {"cluster": cluster}})[0]


def seconds_of(work):
    torch.cuda.synchronize()
    start = now()
    work()
    torch.cuda.synchronize()
    return now() - start


def memory_mib():
    return torch.cuda.memory_allocated() / MIB, torch.cuda.memory_reserved() / MIB


def allocate(size):
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def test_the_allocator_rounds_splits_merges_and_caches():
    def program():
        tiny = allocate(1)
        assert memory_mib() == (512 / MIB, 2)
        del tiny
        first, second = allocate(3 * MIB), allocate(16.5 * MIB)
        assert memory_mib() == (20, 22)  # The second takes the segment's last half MiB too.
        del first, second
        whole, large = allocate(19 * MIB), allocate(101 * MIB)
        assert memory_mib() == (122, 124)
        del large
        with torch.cuda.stream(torch.cuda.Stream()):
            allocate(50 * MIB)
        assert memory_mib() == (20, 174)
        torch.cuda.empty_cache()
        assert memory_mib() == (20, 20) and whole.is_cuda

    on_one_gpu(program)


def test_memory_that_another_stream_still_uses_is_not_given_out():
    def program():
        side = torch.cuda.Stream()
        for _ in range(3):
            tensor = allocate(100 * MIB)
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**9)
            tensor.record_stream(side)
            del tensor
        assert memory_mib() == (0, 300)
        side.synchronize()
        tensors = [allocate(100 * MIB) for _ in range(3)]
        assert memory_mib() == (100 * len(tensors), 300)

    on_one_gpu(program)


@pytest.mark.parametrize("is_expandable", [False, True])
def test_spans_never_overlap_and_all_memory_comes_back(is_expandable):
    draw, spans = random.Random(0), []
    allocator = Allocator(2000 * MIB, is_expandable, lambda events: [False] * len(events))
    for _ in range(3000):
        if spans and draw.random() < 0.45:
            allocator.free(spans.pop(draw.randrange(len(spans))), [1] * (draw.random() < 0.1))
        elif span := allocator.allocate(int(2 ** draw.uniform(5, 28)), draw.randrange(2)):
            end = span.address + span.size
            assert not any(s.address < end and span.address < s.address + s.size for s in spans)
            spans.append(span)
        assert sum(s.size for s in spans) == allocator.allocated.current
        assert allocator.allocated.current <= allocator.reserved.current <= allocator.limit
    assert allocator.retries > allocator.failures > 0
    for span in spans:
        allocator.free(span, [])
    allocator.empty_cache()
    assert allocator.reserved.current == 0


def test_expandable_segments_leave_no_gaps(monkeypatch):
    def program():
        for size in range(100, 1001, 100):
            allocate(size * MIB)
        return memory_mib()[1]

    assert on_one_gpu(program) == 5500
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert on_one_gpu(program) == 1000


def test_a_full_gpu_says_what_holds_its_memory():
    def program():
        model = nn.Linear(2**15, 2**15, bias=False, device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        model(torch.ones(8, 2**15, device="cuda")).sum().backward()
        optimizer.step()
        return [torch.ones(2**32, device="cuda") for _ in range(4)]

    with pytest.raises(torch.OutOfMemoryError) as caught:
        on_one_gpu(program)
    line = program.__code__.co_firstlineno + 5
    assert str(caught.value).startswith("CUDA out of memory. Tried to allocate 16.00 GiB.")
    assert re.findall(r"\n +(.+ GiB)  (.+) \(", str(caught.value)) == [
        ("48.00 GiB", f"made at test_predictions.py:{line}"),
        ("8.00 GiB", "optimizer state"),
        ("4.00 GiB", "gradients"),
        ("4.00 GiB", "parameters"),
    ]
    assert f"line {line}," in str(caught.value.__cause__)


def test_time_and_memory_are_the_same_with_values_and_without():
    def program():
        layer = nn.TransformerEncoderLayer(256, 4, 512, dropout=0, batch_first=True)
        model = nn.Sequential(layer, nn.RMSNorm(256), nn.Dropout()).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.randn(4, 64, 256, device="cuda")).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
        return now(), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()

    assert on_one_gpu(program, "virtual") == pytest.approx(on_one_gpu(program), rel=0.01)


def test_the_host_bounds_small_kernels_unless_a_graph_replays_them():
    def program():
        tensor, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()

        def work():
            for _ in range(1000):
                tensor.add_(1)

        with torch.cuda.graph(graph):
            work()
        return seconds_of(work), seconds_of(graph.replay)

    cluster = {"like": "h100", "gpu": {"tuning": {"host_operator": 30}}}
    eager, replayed = on_one_gpu(program, cluster=cluster)
    assert eager == pytest.approx(1000 * 30e-6, rel=0.01) and 0.5e-3 < replayed < 5e-3


def test_a_product_follows_the_cluster_and_the_precision():
    def program():
        matrix = torch.empty(8192, 8192, device="cuda")
        half, times = matrix.bfloat16(), [seconds_of(lambda: matrix @ matrix)]
        torch.set_float32_matmul_precision("high")
        times += [seconds_of(lambda: matrix @ matrix), seconds_of(lambda: half @ half)]
        return torch.cuda.get_device_name(), [2 * 8192**3 / time / 1e12 for time in times]

    for cluster, peaks in (("a100", (19.5, 156, 312)), ("h100", (67, 495, 989))):
        name, rates = on_one_gpu(program, cluster=cluster)
        assert cluster.upper() in name
        assert all(0.5 < rate / peak < 1 for rate, peak in zip(rates, peaks, strict=True))


def test_a_compiled_chain_reads_and_writes_once_and_saves_only_its_input():
    def chain(x):
        return (x.sin() * 2 + 1).tanh().exp() * x

    def program(function):
        x = torch.randn(2**28, device="cuda", requires_grad=True)
        results = []
        forward = seconds_of(lambda: results.append(function(x)))
        kept = torch.cuda.memory_allocated() / x.nbytes
        backward = seconds_of(lambda: results[0].backward(results[0].detach()))
        copy = seconds_of(x.detach().clone)
        return forward / copy, backward / copy, kept, torch.cuda.memory_allocated() / x.nbytes

    assert on_one_gpu(lambda: program(chain))[::2] == pytest.approx((6.5, 4), rel=0.1)
    cluster = {"like": "h100", "gpu": {"tuning": {"host_backward": 0}}}
    forward, backward, *memory = on_one_gpu(lambda: program(torch.compile(chain)), cluster=cluster)
    assert forward < 1.5 and backward < 2 and memory == [2, 3]


def test_the_state_that_a_compiled_function_makes_takes_its_memory():
    def program():
        weight = torch.zeros(2**26, device="cuda", requires_grad=True)
        weight.grad = torch.ones_like(weight)
        step = torch.compile(torch.optim.AdamW([weight], foreach=False).step)
        step()
        return torch.cuda.memory_allocated() / weight.nbytes

    assert on_one_gpu(program) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_with_a_mask_and_dropout_keeps_no_matrix(dtype):
    def program():
        heads = torch.randn(1, 16, 8192, 64, dtype=dtype, device="cuda", requires_grad=True)
        mask = torch.ones(8192, 8192, dtype=torch.bool, device="cuda").tril()
        functional.scaled_dot_product_attention(heads, heads, heads, mask, 0.1).sum().backward()
        return torch.cuda.max_memory_allocated()

    assert on_one_gpu(program) < 16 * 8192**2


@pytest.mark.parametrize("cluster", ["a100", "h100"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_operators_of_cuda_give_the_hosts_values(cluster, dtype):
    def results_on(device):
        torch.manual_seed(0)
        x, weight = (torch.randn(s).to(device, dtype).requires_grad_() for s in ((2, 4, 9, 8), 8))
        normal, mask = functional.rms_norm(x, (8,), weight), torch.rand(9, 9).to(device) < 0.9
        attend = functional.scaled_dot_product_attention
        y = attend(normal, x, x, mask) + attend(x, normal, x, is_causal=True)
        y.square().sum().backward()
        return y.detach(), x.grad, weight.grad

    tolerance = 0.05 if dtype is torch.bfloat16 else 1e-5
    results = on_one_gpu(lambda: results_on("cuda"), "virtual", cluster)
    for result, expected in zip(results, results_on("cpu"), strict=True):
        assert (result - expected).norm() < tolerance * expected.norm()


def test_a_step_is_counted_once_however_many_optimizers_make_it(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, rankwise.torch\n"
        "torch.distributed.init_process_group()\n"
        "weights = [torch.ones(4, device='cuda', requires_grad=True) for _ in range(2)]\n"
        "optimizers = [torch.optim.SGD([weight]) for weight in weights]\n"
        "for seconds in (50, 40, 1, 2, 9):\n"
        "    rankwise.torch.elapse(seconds)\n"
        "    sum(weights).sum().backward()\n"
        "    for optimizer in optimizers * 2:\n"
        "        optimizer.step()\n"
    )
    command = ["-m", "rankwise", "simulate", "--device", "meta", "--summary", "s.json", "train.py"]
    run = python(*command, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert json.loads((tmp_path / "s.json").read_text())["step_s"] == pytest.approx(2, abs=0.01)
