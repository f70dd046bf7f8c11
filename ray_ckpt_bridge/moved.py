"""Pickles name a class or function by its module. These modules of a release have moved, and still import."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "cluster.patient": "cluster.ray.retrying_fs",
    "cluster.run_config": "cluster.ray.run_config",
    "hf.exporting": "cluster.export",
    "hf.prepared": "hf.trainer",
    "hf.restoring": "cluster.restore",
    "store.backend": "store.backends.backend",
    "store.filesystem": "store.backends.filesystem",
    "store.fsspec_backend": "store.backends.fsspec_backend",
    "store.remote": "store.transfer.remote",
    "store.retry": "store.transfer.retry",
    "store.snapshot": "store.records.snapshot",
}
_PREFIX = f"{__package__}."


class MovedModules:
    """A finder and loader for the end of `sys.meta_path`, where it is asked only for what nothing else has."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_PREFIX + MOVED[module.__name__.removeprefix(_PREFIX)])
