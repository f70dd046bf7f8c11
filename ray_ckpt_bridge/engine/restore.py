"""`restore`: a checkpoint or an export as a verified local folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..cluster import ending
from ..cluster.disks.disk import Signature, find_leaders
from ..cluster.disks.downloading import Download, on_every_disk
from ..cluster.disks.fetch import agree_on_first_intact, first_intact
from ..cluster.group import Group
from ..cluster.run import Run, current_run, keeping_random_state
from ..core import layouts, names, versions
from ..core.errors import ConfigurationError, DamagedCheckpointError
from ..core.log import logger
from ..core.mesh import mesh_of
from ..state import model_folder, models, stored_weights
from ..store import arguments, cache, catalog
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.installed import installed_versions
from ..store.run_folder import is_run
from ..store.selection.choice import Choice, exactly
from ..store.selection.selector import Selector
from ..store.transfer.local_disk import disk_errors, locked
from . import origins
from .sources import open_source


def restore(
    source: Any = None,
    to: str | os.PathLike[str] | None = None,
    *,
    step: int | None = None,
    best: bool = False,
    export: str | None = None,
    kept: str | None = None,
    stage: int | None = None,
    weights_only: bool = False,
    overwrite: bool = False,
) -> str | None:
    """Download and verify a checkpoint, and return the folder for `from_pretrained` or `resume_from_checkpoint`.

    `source` is a run or one checkpoint: a URI, a path or a Ray `Checkpoint`. With none, it is this worker's own
    run, and all ranks must call. The result is the newest intact checkpoint, or None if the run has none yet;
    `step`, `best`, `export` or `kept` picks another, and `stage` looks within one `train()` call, counted from 0.
    `weights_only` leaves out training state, and merges sharded weights. An adapter that was trained on a restored
    base comes with that base, where this machine lacks it.
    Other files in `to` that are in the way are replaced only under `overwrite`. With no `to`, the folder is in
    `$RAY_CKPT_CACHE` or `~/.cache/ray-ckpt`, and stays as it is while this process lives.
    In workers, the n-th call with a `source` since the last step, save or report gives every rank the same checkpoint.
    """
    wanted = Selector(step, best, export, kept, stage)
    weights_only, overwrite = arguments.switch(weights_only, "weights_only"), arguments.switch(overwrite, "overwrite")
    run = current_run()
    if source is None and run is None:
        raise ConfigurationError("Outside a Ray Train worker, restore() needs a source: <storage_path>/<run name>.")
    ending.wait_for_saves()  # or ranks that come at different moments would see different checkpoints
    request = _Request(to, wanted, weights_only, overwrite)
    with keeping_random_state():
        folder = request.of_own_run(run) if run and source is None else request.of_source(source, run)
    return str(folder) if folder else None


class _Request:
    def __init__(self, to: Any, wanted: Selector, weights_only: bool, overwrite: bool) -> None:
        self.to = None if to is None else arguments.local_folder(to)
        self.wanted, self.export = wanted, wanted.export
        self.weights_only, self.overwrite = weights_only, overwrite or to is None
        self.is_rank_0 = True

    def of_own_run(self, run: Run) -> Path | None:
        group = run.group()
        run.join(group)
        self.is_rank_0 = group.rank == 0
        with group.together():
            store = self._narrow(run.store(group))
            listed = run.host.listed(store) if self.is_rank_0 and self.export is None else None
            candidates = self._candidates(store, listed, first_start=run.claim.attempt == 1)
        leaders = find_leaders(group, self.to or cache.home(store))

        # A bare restore() is for resuming, where each node needs only the shards that its ranks read.
        to_resume = self.wanted.is_newest and not (self.to or self.weights_only)

        def fetch(found: StoredCheckpoint) -> None:
            saved, folder = found.contents, self._folder(store, found)
            others: list[Path] = []
            paths = [entry.path for entry in saved.files]

            def is_copied_as_it_is() -> bool:
                _refuse_unloadable(found)
                return not (self.weights_only or model_folder.ADAPTER in paths)

            def conclude() -> None:
                with filling.pop_all():
                    if not is_shared:
                        self._fill(store, found, group, others, with_base=not to_resume)
                    self._require_finite(store, found)

            in_shards = to_resume and saved.world_size == group.size and layouts.is_read_in_shards(saved.layout)
            is_shared = group.decide("check the weights", is_copied_as_it_is) or in_shards
            with ExitStack() as filling:
                if leaders[group.rank] == group.rank:
                    with group.together():
                        others = filling.enter_context(self._filling(folder, found))
                if is_shared:
                    download = Download(group, leaders, run.agent, store, found, self.overwrite)
                    download.for_ranks(
                        saved.layout if in_shards else layouts.UNKNOWN, mesh_of(saved), paths, folder, others
                    )
                on_every_disk(group, leaders, conclude)

        found = agree_on_first_intact(group, leaders, store, candidates, fetch)
        if found and self.is_rank_0:
            run.forget(candidates.damage)
        return self._announce(store, found) if found else None

    def of_source(self, source: Any, run: Run | None) -> Path | None:
        """No rank waits for another here, as a model is often loaded on some ranks only."""
        store = self._narrow(open_source(source, run))
        group = run.group(name="restore") if run else None
        self.is_rank_0 = not group or group.rank == 0
        found = first_intact(self._candidates(store, None), lambda each: self._download_once(store, each, group))
        if run and group:
            # Another rank may have come before a new commit, or have met damage that this one did not.
            request = run.name_a_request(cache.digest(store.uri, self.wanted))
            name = group.first_answer(request, found and found.name)
            if name != (found and found.name):
                found = (
                    None
                    if name is None
                    else self._download_once(store, catalog.inspect(store.remote, name, [name]), group)
                )
        if found:
            return self._announce(store, found)
        children = store.remote.children()
        # Train V1 puts Ray's marker beside folders of trials, which may well have checkpoints.
        is_bare = is_run(children) and all(name.startswith((".", "checkpoint_")) for name in children)
        is_own = run is not None and store.uri == run.uri
        if store.only or not (is_own or is_bare or names.ATTEMPTS in children):
            raise store.not_found()
        return None

    def _narrow(self, store: CheckpointStore) -> CheckpointStore:
        return store if self.export is None else store.export(self.export)

    def _candidates(self, store: CheckpointStore, listed: list[str] | None, first_start: bool = True) -> Choice:
        # Whoever asks for one particular model must never get another in its place.
        exact = not self.wanted.is_newest or store.only
        only = (lambda: exactly(store, self.wanted)) if exact else None
        return Choice(store, listed, first_start=first_start, only=only)

    def _folder(self, store: CheckpointStore, found: StoredCheckpoint) -> Path:
        return self.to or cache.folder_for(store, found, self.weights_only)

    def _announce(self, store: CheckpointStore, found: StoredCheckpoint) -> Path:
        if self.to is None:  # each rank is a holder, not only the one that downloaded
            with disk_errors(cache.home(store), 0, "restore a checkpoint"):
                cache.hold(self._folder(store, found))
        origins.remember(self._folder(store, found), found)
        if self.is_rank_0:
            verified = "verified" if found.status == "committed" else "unverified, as it has no manifest"
            logger.info(f"Restored {found.label} from {found.uri} to {self._folder(store, found)}: {verified}.")
        return self._folder(store, found)

    def _download_once(self, store: CheckpointStore, found: StoredCheckpoint, group: Group | None) -> StoredCheckpoint:
        """The first rank on a disk downloads. The others find its note that these very files are good."""
        _refuse_unloadable(found)
        folder = self._folder(store, found)

        def fact() -> str:
            paths = [folder / entry.path for entry in found.contents.files] + [*folder.glob("*model.safetensors")]
            return cache.digest(
                found.uri, self.weights_only, [(path, Signature.of(path)) for path in paths if path.exists()]
            )

        with self._filling(folder, found) as others:
            if not (group and group.is_noted(fact())):
                self._fill(store, found, group, others)
                self._require_finite(store, found)
                if group:
                    group.note(fact())
        return found

    def _require_finite(self, store: CheckpointStore, found: StoredCheckpoint) -> None:
        """Of the newest or the best. Whoever names a checkpoint may want to see what went wrong in it."""
        if not store.only and not self.wanted.is_by_name:
            try:
                stored_weights.require_finite(self._folder(store, found), found.contents)
            except DamagedCheckpointError:
                self.overwrite = True  # only these files are in the way of the checkpoint before
                raise

    @contextmanager
    def _filling(self, folder: Path, found: StoredCheckpoint) -> Iterator[list[Path]]:
        turn = locked(folder, cache.LOCK) if self.to else cache.filling(folder)
        with disk_errors(self.to or folder.parent, found.contents.size, "restore a checkpoint"), turn as others:
            yield others or []

    def _fill(
        self,
        store: CheckpointStore,
        found: StoredCheckpoint,
        group: Group | None,
        others: list[Path],
        with_base: bool = True,
    ) -> None:
        folder, progress = self._folder(store, found), group.keep_alive if group else lambda size: None
        model_folder.fill(
            store,
            found,
            folder,
            weights_only=self.weights_only,
            overwrite=self.overwrite,
            hints=others,
            progress=progress,
        )
        if with_base and (
            base := model_folder.add_base(store, found, folder, overwrite=self.overwrite, progress=progress)
        ):
            origins.remember(folder / model_folder.BASE, base)


def _refuse_unloadable(found: StoredCheckpoint) -> None:
    weights = [entry.path for entry in found.contents.files if layouts.is_weights(entry.path)]
    only_bin = bool(weights) and not any(".safetensors" in path for path in weights)
    if only_bin and models.zero3_is_on() and versions.NO_META_LOAD.applies_to(installed_versions()):
        raise ConfigurationError(f"{found.uri} has .bin weights. {versions.NO_META_LOAD}")
