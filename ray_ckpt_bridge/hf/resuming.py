"""Where a prepared Trainer starts: the run's own newest intact checkpoint, or else where the user said."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cluster.fetching import first_intact, to_output_folder
from ..cluster.sources import open_source
from ..core import layouts, names, scores
from ..core.errors import ResumeError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import human_size
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.choice import Choice
from . import fingerprint, transformers_api
from .best import Best
from .session import Session


@dataclass(frozen=True)
class Start:
    folder: str | bool | None = None  # for the Trainer's `resume_from_checkpoint`
    manifest: Manifest | None = None
    source: CheckpointStore | None = None  # another run that it comes from


def find_start(session: Session, given: Any, *, needs_best: bool) -> Start:
    """Choose, verify and download. All ranks call it."""
    run, group = session.run, session.group
    store = run.store(group)
    with group.together():
        listed = run.worker.listed(store) if group.rank == 0 else []
    candidates = Choice(
        store,
        listed,
        stage=run.stage,
        to_train=True,
        first_start=run.claim.attempt == 1,
        on_fallback=run.metrics.fallbacks.inc,
    )
    overridden = " It takes the place of resume_from_checkpoint." if given and given is not True else ""
    if own := _fetch(session, store, candidates, None, needs_best, "the run's newest intact checkpoint." + overridden):
        _catch_up(session, candidates, own, [*listed, *filter(None, [run.reported])])
        session.parent = own.name
        if group.rank == 0:
            run.metrics.last_commit.set(own.contents.created.timestamp())
        return Start(str(session.disk.folder(own.contents.step)), own.contents)

    given = given or (run.worker.starting_point() if run.stage == 0 else None)
    if not given:
        if group.rank == 0:
            logger.info(f"Starting from step 0: {store.uri} has no checkpoint for this train() call yet.")
        return Start()
    if given is True:
        return Start(True)
    if group.agree("look at resume_from_checkpoint", _is_plain_folder(given), any):
        return _start_from_folder(session, Path(str(given).strip()).expanduser(), needs_best)

    with group.together():
        source = open_source(given, run, group)
    why = "given as resume_from_checkpoint, as the run has none of its own."
    found = _fetch(session, source, Choice(source, to_train=True), source.run.uri, needs_best, why)
    if found is None:
        raise source.not_found()
    return Start(str(session.disk.folder(found.contents.step)), found.contents, source.run)


def _fetch(
    session: Session, store: CheckpointStore, candidates: Choice, elsewhere: str | None, needs_best: bool, why: str
) -> StoredCheckpoint | None:
    group, disk = session.group, session.disk
    began, fetched = time.monotonic(), 0

    def fetch(found: StoredCheckpoint) -> None:
        nonlocal fetched
        manifest = found.contents
        group.agree(
            "check the checkpoint",
            None,
            lambda _: fingerprint.refuse_another_job(manifest, session.template, found.uri),
        )
        fetched += to_output_folder(group, disk, store, found, under_zero=session.template.layout in layouts.ZERO)
        session.best = Best.of(manifest, elsewhere)
        if needs_best:
            session.fetch_best(store.run)

    found = first_intact(group, disk.leaders, candidates, fetch)
    total = group.agree("count the downloads", fetched, sum)
    if found is None:
        session.best = None
        return None
    session.run.step = found.contents.step
    if group.rank == 0:
        logger.info(
            f"Resuming from step {found.step}, {found.uri}: {why} Downloaded {human_size(total)} to "
            f"{len(set(disk.leaders))} disk(s) in {time.monotonic() - began:.1f} s."
        )
        if found.status == "unverified":
            logger.warning("That checkpoint has no manifest, so its contents are unverified.")
        fingerprint.warn_of_changes(found.contents, session.template)
    return found


def _catch_up(session: Session, candidates: Choice, chosen: StoredCheckpoint, known: list[str]) -> None:
    """Report what an earlier attempt committed but did not live to tell Ray."""
    late: dict[str, dict[str, Any]] = {}

    def find(_: object) -> list[str]:
        late.update({found.name: scores.for_ray(found.contents) for found in candidates.unreported(chosen, known)})
        if late:
            session.run.check_claim()
        return list(late)

    for name in session.group.agree("catch up on reports", None, find):
        session.run.report(name, late.get(name, {}))


def _is_plain_folder(given: Any) -> bool:
    """Whether this is a folder as the Trainer writes it, with no manifest to verify it by."""
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        return False
    folder = Path(str(given).strip()).expanduser()
    return (folder / layouts.STATE).is_file() and not (
        names.is_checkpoint(folder.parent.name) and (folder.parent / names.MANIFEST).exists()
    )


def _start_from_folder(session: Session, folder: Path, needs_best: bool) -> Start:
    group = session.group
    with group.together():
        if not (folder / layouts.STATE).is_file():
            raise ResumeError(
                f"resume_from_checkpoint names {folder}, which this node lacks. Copy it to every node, or pass its "
                "s3:// URI."
            )
        best = json.loads((folder / layouts.STATE).read_text()).get("best_model_checkpoint")
    if step := transformers_api.step_in(best):
        beside = folder.with_name(f"checkpoint-{step}")  # the folders may have moved since
        session.best = Best(step, folder=str(beside.absolute()) if beside.is_dir() else best)
        if needs_best:
            session.fetch_best()
    if group.rank == 0:
        logger.info(
            f"Resuming from {folder}, unverified: given as resume_from_checkpoint, as the run has no checkpoint."
        )
    return Start(str(folder))
