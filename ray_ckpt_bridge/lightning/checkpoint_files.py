"""The files of each `ModelCheckpoint` that its state names, which would be lost with their node."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core import layouts
from ..engine.parts import Part, Save, Start
from ..upstream.patching import patched
from .lightning_api import layout, pl

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


class CheckpointFiles(Part):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _callbacks(self) -> Iterator[tuple[str, Any]]:
        """Each with its folder within a checkpoint. One that writes to a bucket needs none."""
        found = (each for each in self._trainer.callbacks if isinstance(each, pl.callbacks.ModelCheckpoint))
        for index, each in enumerate(found):
            if "://" not in str(each.dirpath):
                yield f"{layouts.CALLBACK_FILES}/{index}", each

    def following(self, wait_for_uploads: Callable[[], None]) -> ExitStack:
        """A sharding strategy writes over its files in place, and an upload may still be reading those."""
        undo, is_sharded = ExitStack(), layout(self._trainer) not in (layouts.LIGHTNING_DDP, layouts.LIGHTNING_FULL)

        def save(real: Callable[..., None], *args: Any) -> None:
            wait_for_uploads()
            real(*args)

        for _, each in self._callbacks():
            if is_sharded:
                undo.enter_context(patched(each, _save_checkpoint=partial(save, each._save_checkpoint)))
        return undo

    def loading(self) -> ExitStack:
        """Around Lightning's load of one of our checkpoints."""
        undo = ExitStack()
        for _, each in self._callbacks():
            undo.enter_context(patched(each, load_state_dict=partial(_load_here, each, each.load_state_dict)))
        return undo

    def save(self, save: Save) -> None:
        """By hard links. Each disk adds what it has."""
        for folder, callback in self._callbacks():
            for path in _named_by(callback):
                for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
                    stored = save.folder / folder / _stored_name(callback, path) / file.relative_to(path)
                    stored.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(FileExistsError):  # another rank on this disk came first
                        _link(file.resolve(), stored)

    def load(self, start: Start) -> None:
        """Onto every disk, as any rank may be asked to load one."""
        for folder, callback in self._callbacks() if self._trainer.local_rank == 0 else ():
            for path in _named_by(callback):
                stored = start.folder / folder / _stored_name(callback, path)
                for file in [stored] if stored.is_file() else filter(Path.is_file, stored.rglob("*")):
                    (target := path / file.relative_to(stored)).parent.mkdir(parents=True, exist_ok=True)
                    # Nodes may share the disk.
                    partial_file = target.with_name(f".{target.name}.{self._trainer.global_rank}")
                    os.replace(shutil.copy(file, partial_file), target)


def _named_by(callback: Any) -> set[Path]:
    return {Path(each) for each in (*(getattr(callback, name) for name in _PATHS), *callback.best_k_models) if each}


def _stored_name(callback: Any, path: Path) -> str:
    return quote(os.path.relpath(path, callback.dirpath), safe="=")


def _link(file: Path, to: Path) -> None:
    try:
        os.link(file, to)
    except FileExistsError:
        raise
    except OSError:  # on another filesystem
        with open(file, "rb") as source, open(to, "xb") as target:
            shutil.copyfileobj(source, target)


def _load_here(callback: Any, load: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
    """Its folder is often another after a restart, and Lightning would then forget its scores."""
    before, now = state.get("dirpath"), callback.dirpath

    def moved(path: str) -> str:
        return os.path.join(now, os.path.relpath(path, before)) if path and before and now else path

    scores = {moved(path): score for path, score in state.get("best_k_models", {}).items()}
    load({**state, **{name: moved(state.get(name, "")) for name in _PATHS}, "dirpath": now, "best_k_models": scores})
