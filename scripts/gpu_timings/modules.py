"""Turns the times of whole modules and steps into rows for fit-gpus.

It runs each on PyTorch's meta device, and lists the operators that a GPU would have been given.
"""

import json
import runpy
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpu_timings.tables import Json, read, row

aten = torch.ops.aten


def described(value: object, written: bool = False) -> object:
    if isinstance(value, Tensor):
        return {
            "dtype": str(value.dtype).removeprefix("torch."),
            "width": value.element_size(),
            "shape": list(value.shape),
            **({} if value.is_contiguous() else {"strides": list(value.stride())}),
            **({"written": True} if written else {}),
            **({"host": True} if value.is_cpu else {}),
        }
    if isinstance(value, list | tuple):
        return [described(entry, written) for entry in value]
    return value if isinstance(value, int | float) else None


class Recorder(TorchDispatchMode):
    """Counts the distinct calls of operators."""

    def __init__(self, tf32: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tf32 = tf32
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = func._schema
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, result))):
            written = [bool(a.alias_info and a.alias_info.is_write) for a in schema.arguments]
            new = (
                []
                if any(written)
                else [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            )
            call = {
                "op": schema.name,
                "args": [described(*pair) for pair in zip(args, written, strict=False)],
                "results": described(new),
                "pointwise": torch.Tag.pointwise in func.tags,
                "tf32": self.tf32,
            }
            self.counts[json.dumps(call)] += 1
        return result


class RmsNorm(torch.autograd.Function):
    """The fused operator, which the meta device would break up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(x, weight)
        return aten.native_layer_norm(x, weight.shape, weight, None, 1e-6)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        rows = x.new_empty((*x.shape[:-1], 1))
        wanted = [True, True, False]
        return aten.native_layer_norm_backward(
            gradient, x, weight.shape, rows, rows, weight, None, wanted
        )[:2]


class AsOnH100(TorchFunctionMode):
    """Picks the kernels that PyTorch 2.11 does on an H100, and converts as autocast does."""

    def __init__(self, autocast: bool) -> None:
        super().__init__()
        self.autocast = autocast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.autocast and func in (F.linear, F.conv2d):
            args = [value.bfloat16() if isinstance(value, Tensor) else value for value in args]
        if func is F.rms_norm:
            return RmsNorm.apply(args[0], kwargs["weight"])
        if func is F.scaled_dot_product_attention:
            is_16_bit = args[0].element_size() == 2
            name = f"_scaled_dot_product_{'cudnn' if is_16_bit else 'efficient'}_attention"
            return getattr(aten, name)(*args, None, True, 0.0, True)[0]
        return func(*args, **(kwargs or {}))


def calls_of(run: Callable[[], object], autocast: bool = False, tf32: bool = False) -> list[Json]:
    with AsOnH100(autocast), Recorder(tf32) as recorder:
        run()
    return [json.loads(text) | {"count": count} for text, count in recorder.counts.items()]


def optimizer_calls(parameters: list[Tensor], kind: str, clips: bool) -> list[Json]:
    gradients = [torch.empty_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    if kind == "sgd":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(parameters, momentum=0.9, foreach=True)
    else:
        optimizer = torch.optim.AdamW(parameters, foreach=True)
    if kind != "fused":
        optimizer.step()

    @torch.no_grad()
    def step() -> None:
        if clips:
            torch._foreach_norm(gradients)
            torch._foreach_mul_(gradients, 1.0)
        if kind != "fused":
            optimizer.step()
            return
        settings = {"lr": 1.0, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1.0}
        lists: tuple[list[Tensor], ...] = (parameters, gradients, gradients, gradients, [], [])
        aten._fused_adamw_(*lists, **settings, amsgrad=False, maximize=False)

    return calls_of(step)


def transformer_calls(script: Json, settings: Json) -> list[Json]:
    s = script["Settings"](**settings)
    with torch.device("meta"):
        model = script["Model"](s).to(torch.bfloat16 if s.precision == "bf16" else torch.float32)
        tokens = torch.empty(s.batch, s.seq, dtype=torch.int64)
    model.recompute = False

    def passes() -> None:
        for _ in range(s.accumulate):
            model(tokens, tokens).backward()

    calls = calls_of(passes, s.precision == "autocast", s.precision == "tf32")
    return calls + optimizer_calls(list(model.parameters()), s.optimizer, clips=True)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(normalized(inputs, width, 1, 1), nn.ReLU(inplace=True)),
            *(normalized(width, width, 3, stride), nn.ReLU(inplace=True)),
            normalized(width, 4 * width, 1, 1),
        )
        self.skip = (
            nn.Identity() if inputs == 4 * width else normalized(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: Tensor) -> Any:
        return self.main(x).add_(self.skip(x)).relu_()


def normalized(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def resnet50_calls() -> list[Json]:
    with torch.device("meta"):
        layers = [normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for index in range(count):
                layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
                inputs = 4 * width
        model = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
        )
        images = torch.empty(256, 3, 224, 224)
    calls = calls_of(lambda: model(images).sum().backward(), autocast=True)
    # The measured run had the channels last, which the meta device does not keep.
    for call in calls:
        for value in call["args"]:
            if call["op"].startswith("aten::convolution") and isinstance(value, dict):
                _, channels, height, width = value["shape"]
                value["strides"] = [channels * height * width, 1, channels * width, channels]
    return calls + optimizer_calls(list(model.parameters()), "fused", clips=False)


def h100_steps(folder: Path) -> Iterator[Json]:
    """Yields the steps whose time is that of their kernels, and whose operators are all plain."""
    script = runpy.run_path(str(folder / "train_step.py"))
    for line in (folder / "h100_steps.jsonl").read_text().splitlines():
        r = json.loads(line)
        if "step_ms" not in r or r["host_ms"] > 0.8 * r["step_ms"]:
            continue
        if r["settings"] == "resnet50":
            yield row(
                "ResNet-50 step", "training", 1e3 * r["step_ms"], *resnet50_calls(), weight=40
            )
        elif not r["settings"].get("compile") and not r["settings"].get("recompute"):
            calls = transformer_calls(script, r["settings"])
            yield row("Transformer steps", "training", 1e3 * r["step_ms"], *calls, weight=40)


def liger_calls(module: str, dtype: torch.dtype, size: dict[str, int]) -> list[Json]:
    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def cross_entropy(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, logits.new_empty(len(logits), dtype=torch.int64))

    def forward() -> Tensor:
        if module == "cross_entropy":
            return cross_entropy(empty(size["B"] * size["T"], size["V"]))
        if module == "linear_cross_entropy":
            return cross_entropy(
                F.linear(empty(size["BT"], size["H"]), empty(size["V"], size["H"]))
            )
        if module == "layer_norm":
            return F.layer_norm(empty(size["M"], size["N"]), [size["N"]])
        if module == "rms_norm":
            x = empty(size["M"], size["H"]).float()
            return empty(size["H"]) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
                dtype
            )
        hidden, wide = size["hidden_size"], size["intermediate_size"]
        x, up = empty((size.get("B") or size["bsz"]) * size["T"], hidden), empty(wide, hidden)
        return F.linear(F.silu(F.linear(x, up)) * F.linear(x, up), empty(hidden, wide))

    return calls_of(forward)


def liger(folder: Path, gpu: str) -> Iterator[Json]:
    """Yields forward passes. Those with products run long enough to reach the power limit."""
    for r in read(folder / "modules.csv", gpu):
        # The shorter ones time the host.
        if r["module"] != "rope" and float(r["forward_ms"]) > 0.25:
            pairs = (word.split("=") for word in r["shape"].split())
            size = {name: int(value) for name, value in pairs if value.isdigit()}
            calls = liger_calls(r["module"], getattr(torch, r["dtype"] or "float32"), size)
            yield row("Liger modules", "training", 1e3 * float(r["forward_ms"]), *calls, weight=5)
