"""What each Python process under `tunekit run` imports at its start, as this folder is on its PYTHONPATH.

It imports nothing heavy: a script may still have environment variables to set before it imports torch.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _AfterImport:
    """Starts tunekit once torch has been imported, or just before tunekit's own runtime would import it."""

    def __init__(self) -> None:
        self._asking_others = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("torch", "tunekit.runtime") or self._asking_others:
            return None
        self._asking_others = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking_others = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_start(module: object) -> None:
                execute(module)
                self._start()

            spec.loader.exec_module = execute_and_start
        return spec  # type: ignore[no-any-return]

    def _start(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            if importlib.util.find_spec("tunekit"):  # the script may start a Python of another environment
                importlib.import_module("tunekit.integrations.script").start()


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_sitecustomize()
