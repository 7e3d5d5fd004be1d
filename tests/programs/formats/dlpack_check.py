"""Exchanges tensors with PyTorch and NumPy, in both directions and both forms of DLPack."""

import ctypes
import itertools
import sys
import weakref

import numpy as np
import torch

DTYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64"]
TORCH_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
USED = {versioned: b"used_" + name for versioned, name in NAMES.items()}

peer = ctypes.PyDLL(sys.argv[1])
peer.peer_import.argtypes = [ctypes.c_void_p, ctypes.c_bool]
peer.peer_import.restype = ctypes.c_char_p
peer.peer_export.restype = ctypes.c_void_p
peer.peer_element.restype = ctypes.c_double
api = ctypes.pythonapi
api.PyCapsule_GetPointer.argtypes = api.PyCapsule_SetName.argtypes = [
    ctypes.py_object,
    ctypes.c_char_p,
]
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
api.PyCapsule_New.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
api.PyCapsule_New.restype = ctypes.py_object


def give(array, versioned):
    """Hands an array to Rankwise, and returns how Rankwise describes it."""
    capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
    pointer = api.PyCapsule_GetPointer(capsule, NAMES[versioned])
    reply = peer.peer_import(pointer, versioned).decode()
    if not reply.startswith("UsageError"):
        api.PyCapsule_SetName(capsule, USED[versioned])
    return reply


class Exported:
    """The peer's tensor, as a producer of Python's DLPack protocol."""

    def __init__(self, versioned):
        self.versioned = versioned

    def __dlpack__(self, **_):
        return api.PyCapsule_New(peer.peer_export(self.versioned), NAMES[self.versioned], None)

    def __dlpack_device__(self):
        return (1, 0)


def check_dtype(library, name, versioned):
    expected = [0, 1, 1, 1, 1, 1] if name == "bool" else [0, 1, 2, 3, 4, 5]
    dtype = getattr(library, name)

    peer.peer_make(name.encode())
    taken = library.from_dlpack(Exported(versioned))
    peer.peer_drop()
    assert taken.dtype == dtype, (taken.dtype, name)
    assert taken.tolist() == [expected[:3], expected[3:]], (taken, name)

    assert give(library.asarray(expected, dtype=dtype).reshape(3, 2), versioned) == f"{name}[3, 2]"
    assert [peer.peer_element(i) for i in range(6)] == expected


def check_layouts(library, versioned):
    matrix = library.zeros((3, 2), dtype=library.float32)
    assert give(matrix[1:], versioned) == "float32[2, 2]"
    matrix[1, 1] = 7
    assert peer.peer_element(1) == 7
    assert library.from_dlpack(Exported(versioned)).tolist() == [[0, 7], [0, 0]]

    assert give(library.asarray(2.5, dtype=library.float64), versioned) == "float64[]"
    assert library.from_dlpack(Exported(versioned)).item() == 2.5
    assert give(matrix[:0], versioned) == "float32[0, 2]"
    assert tuple(library.from_dlpack(Exported(versioned)).shape) == (0, 2)
    assert give(matrix[:1].T, versioned) == "float32[2, 1]"
    assert "not contiguous" in give(matrix.T, versioned)
    assert "has no dtype" in give(library.zeros(2, dtype=library.complex64), versioned)


def check_ownership(versioned):
    array = np.arange(3)
    alive = weakref.ref(array)
    give(array, versioned)
    del array
    assert alive() is not None
    peer.peer_drop()
    assert alive() is None


def check_read_only():
    array = np.arange(3, dtype=np.int32)
    assert give(array, True) == "int32[3]"
    assert np.from_dlpack(Exported(True)).flags.writeable
    array.flags.writeable = False
    assert give(array, True) == "int32[3] read-only"
    assert not np.from_dlpack(Exported(True)).flags.writeable


for library, versioned in itertools.product([torch, np], [False, True]):
    for name in DTYPES + (TORCH_DTYPES if library is torch else []):
        check_dtype(library, name, versioned)
    check_layouts(library, versioned)
check_ownership(False)
check_ownership(True)
check_read_only()
peer.peer_drop()
print("all passed")
