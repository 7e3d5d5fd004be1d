"""The generators of virtual GPUs.

As on CUDA, a generator's state is a seed and an offset, which DTensor and others set by hand. An
operator draws from a generator of the host that is seeded by both, so the numbers are not CUDA's.
"""

import hashlib
import secrets
import struct
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

HostGenerator = torch._C.Generator
_DEFAULT_SEED = 67280421310721  # PyTorch's.
_STATE = struct.Struct("QQ")
_by_address: "weakref.WeakValueDictionary[int, GpuGenerator]" = weakref.WeakValueDictionary()


class GpuGenerator(HostGenerator):
    def __new__(cls, device: torch.device) -> Self:
        return super().__new__(cls)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.state = [_DEFAULT_SEED, 0]  # Generators may share it, by graphsafe_set_state.
        _by_address[self._cdata] = self  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def __reduce__(self) -> Any:
        return GpuGenerator, (self._device,), list(self.state)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def manual_seed(self, seed: int) -> Self:
        self.state[:] = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53)).initial_seed()

    def initial_seed(self) -> int:
        return self.state[0]

    def get_offset(self) -> int:
        return self.state[1]

    def set_offset(self, offset: int) -> Self:
        self.state[1] = offset
        return self

    def get_state(self) -> Tensor:
        return torch.tensor(list(_STATE.pack(*self.state)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> Self:
        if state.dtype is not torch.uint8 or state.is_cuda:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self.state[:] = _STATE.unpack(bytes(state.tolist()))
        return self

    def clone_state(self) -> "GpuGenerator":
        clone = GpuGenerator(self._device)
        clone.state = list(self.state)
        return clone

    def graphsafe_get_state(self) -> "GpuGenerator":
        alias = GpuGenerator(self._device)
        alias.state = self.state
        return alias

    def graphsafe_set_state(self, other: Any) -> Self:
        self.state = other.state
        return self


class _AnyGenerator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, HostGenerator)


class Generator(metaclass=_AnyGenerator):
    """It takes the place of torch.Generator."""

    def __new__(cls, device: Any = "cpu") -> Any:
        device = torch.device(device)
        return GpuGenerator(device) if device.type == "cuda" else HostGenerator(device)


def all_generators() -> list[GpuGenerator]:
    return list(_by_address.values())


def require_of_host(generator: Any) -> None:
    if generator is not None and generator._cdata in _by_address:
        raise RuntimeError("Expected a 'cpu' device type for generator but found 'cuda'")


def draw(
    function: Callable[..., Any], names: list[str], args: Any, kwargs: dict[str, Any], gpu: int
) -> Any:
    """Runs a random operator, whose arguments have those names."""
    if "generator" in names[: len(args)]:
        kwargs, args = dict(zip(names, args, strict=False)) | kwargs, ()
    generator: Any = torch.cuda.default_generators[gpu]
    if (given := kwargs.get("generator")) is not None:
        generator = _by_address.get(given._cdata)
        if generator is None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    seed = int.from_bytes(hashlib.blake2b(_STATE.pack(*generator.state), digest_size=8).digest())
    generator.state[1] += 4
    if "generator" in names:
        return function(*args, **kwargs | {"generator": HostGenerator().manual_seed(seed)})
    host = torch.default_generator
    saved = host.get_state()
    host.manual_seed(seed)
    try:
        return function(*args, **kwargs)
    finally:
        host.set_state(saved)
