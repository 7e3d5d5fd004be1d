"""Python runs this at the start of each interpreter that a simulated script starts.

If that interpreter goes on to import PyTorch, it becomes a part of the simulation.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _AttachAfterTorch:
    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch" or getattr(self, "_is_searching", False):
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
            has_rankwise = importlib.util.find_spec("rankwise") is not None
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None or not has_rankwise:
            return spec
        execute = spec.loader.exec_module

        def execute_and_attach(module: Any) -> None:
            execute(module)
            if "rankwise.torch" in sys.modules:  # That package is importing PyTorch.
                sys.modules["rankwise.torch"].__dict__["_attaches_at_end"] = True
            else:
                importlib.import_module("rankwise.torch._sim._rank._process").attach()

        vars(spec.loader)["exec_module"] = execute_and_attach
        return spec


def _run_the_machines_own() -> None:
    """This file hides any other sitecustomize."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if p != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_machines_own()
if "RANKWISE_SIMULATION" in os.environ:
    sys.meta_path.insert(0, _AttachAfterTorch())
