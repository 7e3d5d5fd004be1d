"""torch.cuda on virtual GPUs."""

import copy
import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpus import on_gpus
from rankwise.torch import simulate
from rankwise.torch._virtual._api._autocast import OPERATORS
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.testing import assert_close
from torch.utils.data import DataLoader

AUTOCAST_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"


def own_gpu():
    return torch.device("cuda", dist.get_rank())


@on_gpus
def test_tensors_say_where_they_are():
    host, index = torch.arange(4.0), dist.get_rank()
    tensor = host.cuda()
    with torch.device("cuda"):
        by_default = [torch.ones(2), torch.tensor([1]), nn.Linear(1, 1).weight]
    with torch.inference_mode():
        inferred = [functional.linear(tensor, tensor), tensor.reshape(2, 2).T.reshape(4)]
    with ThreadPoolExecutor() as pool:
        threaded = pool.submit(lambda: torch.ones(1, device=index) + 1).result()
    for made in (
        *by_default,
        *inferred,
        threaded,
        tensor[1:].T.clone().half(),
        host.to(index),
        host.to(torch.device(index)),
        host.to(tensor),
        host.type_as(tensor),
        host.type(torch.cuda.HalfTensor),
        torch.cuda.FloatTensor([1]),
        torch.as_tensor([1], device="cuda"),
        torch.empty(0, device=index),
        torch.zeros_like(host, device="cuda"),
        tensor.new_tensor([1]),
        tensor.new(3),
        tensor.new_zeros(2),
        tensor.max(0).indices,
        tensor[[0, 2]],
        tensor * torch.tensor(2.0),
        functional.one_hot(tensor.long()),
        nn.utils.rnn.pad_sequence([tensor, tensor[:2]]),
        nn.LSTM(4, 2).cuda()(tensor[None])[0],
        tensor.to_sparse().indices(),
        host.to_sparse().cuda().indices(),
        torch.sparse_csr_tensor([0, 1], [0], [1.0], device="cuda").col_indices(),
        nn.LSTM(1, 2).cuda()(nn.utils.rnn.pack_sequence([tensor[:, None]]))[0].data,
        type("Mine", (torch.Tensor,), {})([1.0]).cuda(),
        nn.DataParallel(nn.Linear(1, 1).cuda(), [index, 1 - index])(tensor[:, None]),
        copy.deepcopy(tensor),
        torch.from_dlpack(tensor),
        torch.histc(tensor.int(), 2),
        functional.avg_pool3d(tensor.half().view(1, 1, 2, 2), 1),
        torch.cond(tensor.sum() > 0, torch.sin, torch.cos, (tensor,)),
        pickle.loads(pickle.dumps(tensor)),
        torch.func.vmap(torch.func.grad(lambda x: x * x))(tensor),
    ):
        assert (made.device, made.is_cuda, made.is_cpu) == (own_gpu(), True, False)
    for made in (
        tensor.cpu(),
        tensor.to("cpu"),
        torch.ones_like(tensor, device="cpu"),
        torch.Tensor(4).copy_(tensor),
        torch.linspace(0, tensor[1], 3),
    ):
        assert made.device == torch.device("cpu") and made.numpy().ndim == 1
    assert tensor.to("cuda") is tensor and tensor.add_(1).tolist() == [1, 2, 3, 4]
    assert host.tolist() == [0, 1, 2, 3] and f"device='cuda:{index}'" in repr(tensor)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert (torch.accelerator.current_device_index(), torch.cuda.device_count()) == (index, 2)


@on_gpus
def test_mixing_devices_is_refused():
    tensor, host, other = torch.ones(2).cuda(), torch.ones(2), torch.ones(2).to(1 - dist.get_rank())
    for mistake in (
        lambda: tensor + host,
        lambda: host @ tensor,
        lambda: tensor + other,
        lambda: torch.cat([tensor, host]),
        lambda: host[tensor.long()],
        lambda: tensor.masked_fill(host > 0, 0),
        lambda: torch.tensor(0.0).add_(tensor.sum()),
        lambda: nn.Linear(2, 2)(tensor),
        lambda: torch._foreach_add_([tensor], [host]),
    ):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mistake()
    with pytest.raises(TypeError, match=r"can't convert cuda:\d device type tensor to numpy"):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        host.to("cuda:2")
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.rand(1, generator=torch.Generator("cuda"))
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(DataLoader([host], num_workers=1, collate_fn=lambda batch: batch[0].cuda()))
    sums = torch._foreach_add([tensor, host], [tensor, host])
    assert [each.is_cuda for each in sums] == [True, False]


@on_gpus
def test_a_gradient_goes_back_to_its_tensors_device():
    host, seen = torch.ones(2, requires_grad=True), []
    tensor = host.cuda()
    tensor.register_hook(lambda gradient: seen.append(gradient.device))
    (3 * tensor[0]).cpu().backward()
    assert seen == [own_gpu()] and host.grad.numpy().tolist() == [3, 0]


@on_gpus
def test_a_scalar_and_a_copy_get_their_gradients_on_the_host():
    scale, host = torch.tensor(2.0, requires_grad=True), torch.ones(2, requires_grad=True)
    (torch.empty(2, device="cuda").copy_(host) * scale).sum().backward()
    assert (scale.grad.numpy().item(), host.grad.numpy().tolist()) == (2, [2, 2])


@on_gpus
def test_the_zeros_for_an_unused_output_are_on_the_gpu():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor * 2, tensor * 3

        @staticmethod
        def backward(context, used, unused):
            return used + torch.ones_like(unused) + unused.new_ones(2)

    tensor = torch.ones(2, device="cuda", requires_grad=True)
    Twice.apply(tensor)[0].sum().backward()
    assert tensor.grad.tolist() == [3, 3]


@on_gpus
def test_an_index_may_be_on_the_host():
    tensor, host = torch.zeros(4, device="cuda"), torch.zeros(3)
    tensor[[1, 2]] = 1
    tensor[torch.arange(4) > 1] = 2
    host[:2] = tensor[3]
    assert (tensor.tolist(), host.numpy().tolist()) == ([0, 1, 2, 2], [2, 2, 0])


@on_gpus
def test_sparse_gradients_train_under_ddp():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True).cuda()
    model, optimizer = (
        nn.parallel.DistributedDataParallel(table),
        torch.optim.SparseAdam(table.parameters(), 1),
    )
    model(torch.tensor([dist.get_rank()]).cuda()).sum().backward()
    optimizer.step()
    assert table.weight.flatten().tolist() == pytest.approx([-1, -1, 0], abs=1e-4)


@on_gpus
def test_a_graphed_module_trains_as_the_eager_one():
    eager = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cuda()
    inputs = torch.randn(4, 2, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (torch.ones_like(inputs),))
    graphed.load_state_dict(eager.state_dict())
    for model in (eager, graphed):
        (model(inputs) ** 3).sum().backward()
    assert_close(graphed.state_dict(), eager.state_dict())
    assert_close(graphed[0].weight.grad, eager[0].weight.grad)


def test_the_profiler_is_quiet_about_the_missing_driver(capfd):
    def program():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.ones(1, device="cuda").sin()
        return profile.key_averages().table(sort_by="cuda_time_total")

    assert "aten::sin" in simulate(1, program, device="virtual")[0]
    assert "CUDA" not in capfd.readouterr().err


@on_gpus
def test_the_host_and_each_gpu_have_a_generator():
    torch.manual_seed(1)
    on_host = torch.rand(3)
    torch.manual_seed(1)
    state, first = torch.cuda.get_rng_state(), functional.dropout(torch.ones(64).cuda())
    assert torch.rand(3).equal(on_host) and not functional.dropout(torch.ones(64).cuda()).equal(
        first
    )
    torch.cuda.set_rng_state(state)
    assert functional.dropout(torch.ones(64).cuda()).equal(first) and state.numel() == 16
    own = torch.Generator("cuda")
    draws = [torch.randn(4, device="cuda", generator=own.manual_seed(s)) for s in (5, 5, 6)]
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    assert isinstance(own, torch.Generator) and own.device.type == "cuda"


@on_gpus
def test_autocast_has_cudas_rules():
    layer, inputs = nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda()
    with torch.autocast("cuda"):
        half = layer(inputs)
        # The CPU's rules would leave these four in half precision.
        wide = [half.softmax(1), half.sum(), half**2, functional.layer_norm(half, (4,))]
        assert (half.dtype, half.relu().dtype) == (torch.float16, torch.float16)
        assert {each.dtype for each in wide} == {torch.float32}
        assert torch.addcmul(half, half, inputs).dtype is torch.float32
        assert nn.Linear(4, 4)(inputs.cpu()).dtype is torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(half.sigmoid(), half.detach())
    with torch.autocast("cuda", torch.bfloat16):
        assert (inputs @ inputs.T).dtype is torch.bfloat16
    wide[1].backward()
    assert layer(inputs).dtype is layer.weight.grad.dtype is torch.float32


@pytest.mark.skipif(not AUTOCAST_HEADER.exists(), reason="this PyTorch has no headers")
@pytest.mark.parametrize("rule", OPERATORS)
def test_autocast_lists_the_operators_that_pytorch_does(rule):
    macro = re.search(rf"#define AT_FORALL_{rule}\(_\)((?:.*\\\n)*.*)", AUTOCAST_HEADER.read_text())
    entries = re.findall(r'_\((\w+)(?:, (\w+))?\)|"(\w+)\.(\w+)"', macro[1])
    assert {".".join(filter(None, entry)) for entry in entries} == set(OPERATORS[rule].split())


@on_gpus
def test_a_scaler_skips_the_step_of_a_fused_optimizer():
    weight = nn.Parameter(torch.ones(2).cuda())
    optimizer, scaler = (
        torch.optim.AdamW([weight], 0.5, weight_decay=0, fused=True),
        torch.GradScaler(),
    )
    for factor, expected in ((torch.inf, 1), (1, 0.5)):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == pytest.approx([expected] * 2)
    assert scaler.get_scale() == 2**15


@on_gpus
def test_a_file_remembers_the_device():
    file = io.BytesIO()
    torch.save({"gpu": torch.arange(3).to("cuda:1"), "host": torch.ones(1)}, file)
    for where, devices in (
        (None, ["cuda:1", "cpu"]),
        ("cpu", ["cpu", "cpu"]),
        ({"cuda:1": "cuda:0"}, ["cuda:0", "cpu"]),
        (own_gpu(), [str(own_gpu())] * 2),
    ):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        assert [str(each.device) for each in loaded.values()] == devices
        assert loaded["gpu"].tolist() == [0, 1, 2]


@on_gpus
def test_a_data_loader_pins_its_batches():
    for workers in (0, 1):
        batches = list(DataLoader(torch.arange(4.0), 2, pin_memory=True, num_workers=workers))
        assert all(batch.is_pinned() for batch in batches) and not torch.ones(1).is_pinned()
        assert torch.cat([b.cuda(non_blocking=True) for b in batches]).tolist() == [0, 1, 2, 3]


@on_gpus
def test_a_graph_computes_only_when_it_is_replayed():
    inputs, total, graph = torch.ones(2).cuda(), torch.zeros(2).cuda(), torch.cuda.CUDAGraph()
    norm = nn.BatchNorm1d(1).cuda()
    with torch.cuda.graph(graph):
        doubled, noise = 2 * inputs, torch.rand(2, device="cuda")
        dist.all_reduce(doubled, async_op=True).wait()
        total += doubled
        norm(torch.ones(2, 1, device="cuda"))
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            total.sum().item()
    assert (total.tolist(), norm.running_mean.item()) == ([0, 0], 0)
    noises = []
    for value in (1, 10):
        inputs.fill_(value)
        graph.replay()
        noises.append(noise.tolist())
    assert total.tolist() == [44, 44] and noises[0] != noises[1]


@on_gpus
def test_events_and_memory_have_the_virtual_gpus_figures():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    tensor = torch.empty(2**20, device="cuda")
    start.record()
    torch.cuda._sleep(1_980_000)
    end.record()
    while not torch.cuda.current_stream().query():
        pass
    assert start.elapsed_time(end) == pytest.approx(1)
    del tensor
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 2**22)


def test_a_tensor_that_does_not_fit_is_refused():
    config = {"device": "virtual", "sim": {"cluster": {"gpu": {"memory": "1MiB"}}}}
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4\.00 MiB"):
        simulate(1, lambda: torch.ones(2**20, device="cuda"), config=config)
    with pytest.raises(torch.OutOfMemoryError):  # Nor does it fit on the host.
        simulate(1, lambda: torch.empty(2**50, device="cuda"), device="virtual")


@on_gpus
def test_synchronized_batch_norm_is_that_of_the_whole_batch():
    whole = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    own = slice(0, 2) if dist.get_rank() == 0 else slice(2, 6)
    part, alone, together = (
        whole[own].detach().cuda(),
        nn.BatchNorm1d(3),
        nn.SyncBatchNorm(3).cuda(),
    )
    expected, found = alone(whole), together(part.requires_grad_())
    for outputs in (expected, found):
        (outputs**3).sum().backward()
    dist.all_reduce(together.weight.grad)
    assert_close(
        [found, part.grad, together.running_var, together.weight.grad],
        [expected[own], whole.grad[own], alone.running_var, alone.weight.grad],
        check_device=False,
    )


def attention_with_gradients(attend, device):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(7, heads, 16, generator=generator) for heads in (4, 2, 2)]
    inputs = [each.to(device).requires_grad_() for each in inputs]
    output = attend(*inputs)
    return output, *torch.autograd.grad(output.square().sum(), inputs)


def in_batch(attend, **options):
    return lambda *inputs: attend(
        *(x.transpose(0, 1)[None] for x in inputs), enable_gqa=True, **options
    )[0].transpose(0, 1)


@on_gpus
def test_each_kind_of_attention_has_the_hosts_values():
    def packed(*inputs):
        ends = torch.tensor([0, 3, 7], dtype=torch.int32).cuda()
        return varlen_attn(*inputs, ends, ends, 4, 4, window_size=(-1, 0), enable_gqa=True)

    def sees(batch, head, query, key):
        return (key <= query) & ((key < 3) == (query < 3))

    plain = functional.scaled_dot_product_attention
    mask = sees(0, 0, torch.arange(7)[:, None], torch.arange(7))
    for on_gpu, on_host in (
        (in_batch(plain, is_causal=True), in_batch(plain, is_causal=True)),
        (in_batch(plain, attn_mask=mask.cuda()), in_batch(plain, attn_mask=mask)),
        (packed, in_batch(plain, attn_mask=mask)),
        (
            in_batch(flex_attention, block_mask=create_block_mask(sees, 1, 1, 7, 7, "cuda")),
            in_batch(plain, attn_mask=mask),
        ),
    ):
        found = attention_with_gradients(on_gpu, "cuda")
        assert_close(found, attention_with_gradients(on_host, "cpu"), check_device=False)
        assert all(each.is_cuda for each in found)


@on_gpus
def test_the_shards_of_a_random_dtensor_differ_and_its_replicas_agree():
    mesh = dist.init_device_mesh("cuda", (2,))
    torch.manual_seed(0)
    for placement, agree in ((Shard(0), False), (Replicate(), True)):
        own = distribute_tensor(torch.empty(8, 2, 2, 4), mesh, [placement]).normal_()
        parts = [None, None]
        dist.all_gather_object(parts, own.to_local().tolist())
        assert (parts[0] == parts[1]) == agree
        assert functional.scaled_dot_product_attention(own, own, own).placements == (placement,)


@on_gpus
def test_a_custom_operator_in_python_runs():
    @torch.library.custom_op("test::shifted", mutates_args=(), device_types="cuda")
    def shifted(tensor: torch.Tensor) -> torch.Tensor:
        return tensor + torch.ones(2, device=tensor.device)

    result = torch.compile(shifted)(torch.ones(2).cuda())
    assert (result.device, result.tolist()) == (own_gpu(), [2, 2])
