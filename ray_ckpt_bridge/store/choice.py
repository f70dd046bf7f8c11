"""Which checkpoint: the newest, a step's, the best, those to resume from, and those that Ray has yet to hear of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ..core import names, scores
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, ResumeError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import some
from . import catalog
from .catalog import StoredCheckpoint

if TYPE_CHECKING:
    from .checkpoints import CheckpointStore

MAX_CATCH_UP = 10  # each report can cost Ray's polling interval of 2 s


class Choice:
    """Checkpoints to try, newest first. When they run out, `next` says None only if starting afresh is right."""

    def __init__(
        self,
        store: CheckpointStore,
        listed: list[str] | None = None,
        *,
        stage: int | None = None,
        to_train: bool = False,
        first_start: bool = True,
        on_fallback: Callable[[], None] = lambda: None,
        only: Callable[[], StoredCheckpoint] | None = None,
    ) -> None:
        """`stage` admits only the commits of one `train()` call; `to_train` only those that training can go on from.

        `only` finds the one checkpoint that will do, where there must be no falling back.
        """
        self._only = only
        self._store, self._listed, self._stage, self._to_train = store, listed, stage, to_train
        self._first_start, self._on_fallback = first_start, on_fallback
        self.damage: dict[str, str] = {}
        self._remaining = self._walk()

    def next(self) -> StoredCheckpoint | None:
        return self._only() if self._only else next(self._remaining, None)

    def reject(self, found: StoredCheckpoint, problem: str) -> None:
        """Pass over a checkpoint that could not be fetched."""
        if self._only:
            raise DamagedCheckpointError(f"{found.uri} is damaged: {problem}. `ray-ckpt verify` shows what is intact.")
        if found.name and not self._store.remote.children(found.name) and not self._is_listed_now(found.name):
            self._remaining = self._walk()  # retention took it meanwhile, so there is a newer one
        else:
            self._note(found, problem)

    def _is_listed_now(self, name: str) -> bool:
        return name in (self._store.listed_by_ray() or ())

    def _note(self, found: StoredCheckpoint, problem: str) -> None:
        self.damage[found.name] = problem
        self._on_fallback()
        logger.warning(f"DAMAGED checkpoint {found.uri}: {problem}. Trying the one before it.")

    def _walk(self) -> Iterator[StoredCheckpoint]:
        has_commits = has_later = after_earlier = False
        weights_only, unregistered = [], []
        for found in self._store.newest_first(self._listed):
            has_commits |= found.status == "committed" or (found.status == "damaged" and bool(names.parse(found.name)))
            if found.name in self.damage:
                continue
            if found.status == "damaged":
                self._note(found, str(found.problem).rstrip("."))
            elif not found.usable:
                unregistered += [found.uri] if found.manifest else []
            elif found.status == "unverified" and has_commits:
                continue
            elif self._stage is not None and found.contents.stage < self._stage:
                after_earlier = True
                break
            elif self._stage is not None and found.contents.stage > self._stage:
                has_later = True
            elif self._to_train and not _can_go_on(found):
                weights_only.append(found.uri)
            else:
                if weights_only:
                    logger.warning(f"Passing over {some(weights_only, 2)}: saved with save_only_model=True.")
                if has_later and not found.contents.finished:
                    logger.warning(
                        "A later train() call has checkpoints, but this call has none of its last step. It trains on "
                        "from an earlier one, and if it saves, the later call starts again."
                    )
                yield found
        self._refuse_fresh_start(weights_only, has_later, after_earlier)
        if unregistered and not after_earlier:
            logger.warning(
                f"Not using {unregistered[0]}: it has no manifest and Ray does not list it, so it may be unfinished."
            )

    def _refuse_fresh_start(self, weights_only: list[str], has_later: bool, after_earlier: bool) -> None:
        uri = self._store.uri
        if self.damage:
            raise DamagedCheckpointError(
                f"No checkpoint of {uri} is intact: {some(self.damage.values(), 3)}. Put the files back from a "
                "backup or an older version in the bucket, or start over under a new run name."
            )
        if weights_only:
            raise ResumeError(
                f"{weights_only[0]} was saved with save_only_model=True, so it has no optimizer or random state to "
                "resume from. Set save_only_model=False and use a new run name; to keep these weights, load the "
                "model with from_pretrained(restore(uri))."
            )
        if has_later:
            raise ResumeError(
                f"{uri} has checkpoints of a later train() call of this function, and none of call "
                f"{(self._stage or 0) + 1}. Give each stage of training its own run name."
            )
        # On a first start, Ray may list what the function itself reported before it began to train.
        lost = [
            name
            for name in self._listed or ()
            if not self._first_start or names.DEFAULT_FOLDER in self._store.remote.children(name)
        ]
        if lost and not after_earlier:
            raise ResumeError(
                f"Ray lists checkpoints in {uri} ({some(lost, 3)}), but none is a Trainer's that could be resumed. "
                "To start over, use a new run name."
            )

    def unreported(self, chosen: StoredCheckpoint, known: list[str]) -> list[StoredCheckpoint]:
        """The commits up to `chosen` that are newer than all that Ray knows, oldest first."""
        floor = max((names.order(name) for name in known), default=names.order(""))
        found: list[StoredCheckpoint] = []
        ceiling: str | None = chosen.name
        for commit in self._store.newest_first(self._listed) if names.order(chosen.name) > floor else ():
            if ceiling is None or names.order(commit.name) <= floor or len(found) == MAX_CATCH_UP:
                break
            # Whatever lies between a commit and its parent was passed over by an earlier resume.
            if commit.status == "committed" and names.order(commit.name) <= names.order(ceiling):
                ceiling = commit.contents.parent
                if commit.name not in self.damage and not self._store.verify(commit, quick=True):
                    found.append(commit)
        return found[::-1]


def _can_go_on(found: StoredCheckpoint) -> bool:
    """Weights alone are enough for a run that takes no further step."""
    return found.contents.resumable or (found.contents.finished and found.contents.layout == "ddp")


def latest(store: CheckpointStore) -> StoredCheckpoint | None:
    """The newest usable checkpoint. None if the run has none yet; an error if it has only damaged ones."""
    damaged = None
    for found in store.newest_first():
        if found.usable:
            return found
        damaged = damaged or (found.problem if found.status == "damaged" else None)
    if damaged:
        raise DamagedCheckpointError(f"No checkpoint of {store.uri} is usable. The newest: {damaged}")
    return None


def get(store: CheckpointStore, step: int | None = None, *, best: bool = False) -> StoredCheckpoint:
    """The newest checkpoint, the newest of a step, or the best; an error that says what exists if none."""
    if step is not None and best:
        raise ConfigurationError("Ask for a step or for the best checkpoint, not for both.")
    if step is not None:
        matching = [found for found in store.list() if found.step == step]
        usable = [found for found in matching if found.usable]
        found = next(reversed(usable or matching), None)
    else:
        found = store.best() if best else store.latest()
    if found:
        return found
    steps = sorted({found.step for found in store.list() if found.usable and found.step is not None})
    if not steps:
        raise store.not_found()
    wanted = "best checkpoint, as no metric ranks them" if best else f"checkpoint of step {step}"
    raise CheckpointNotFoundError(f"{store.uri} has no {wanted}. Its steps: {some(steps[::-1], 20)}.")


def newest(store: CheckpointStore, warn: Callable[[str], None]) -> StoredCheckpoint:
    """The newest usable checkpoint, with a warning for each damaged one that it stands in for."""
    passed: list[StoredCheckpoint] = []
    for found in store.newest_first():
        if found.usable:
            for newer in passed:
                if newer.status == "damaged":
                    warn(f"Taking step {found.step}, because a newer checkpoint is damaged: {newer.problem}")
            return found
        passed.append(found)
    if not passed:
        raise store.not_found()
    return next((found for found in passed if found.status == "damaged"), passed[0])


def best_of(
    checkpoints: Sequence[StoredCheckpoint], metric: str | None = None, mode: str = "min"
) -> StoredCheckpoint | None:
    """The best in a listing, within the `train()` call that wrote the newest."""
    if mode not in ("min", "max"):
        raise ConfigurationError(f"mode={mode!r} is not understood. Use 'min' or 'max'.")
    usable = [found for found in checkpoints if found.usable]
    if not usable:
        return None
    newest = usable[-1].contents
    usable = [found for found in usable if found.contents.stage == newest.stage]
    if metric is None:
        if newest.best_step is not None:
            # Never the runner-up in its place: that would be a wrong answer that looks right.
            same = [found for found in usable if found.step == newest.best_step]
            return next((found for found in same[::-1] if newest.best_name in (None, found.name)), None)
        metric, mode = str(newest.ranking.get("key")), newest.ranking.get("mode", "max")
    scored = [(score, found) for found in usable if (score := scores.own_score(found.contents, metric)) is not None]
    return (min if mode == "min" else max)(scored, key=lambda pair: pair[0])[1] if scored else None


def best_candidates(
    store: CheckpointStore, newest: Manifest, name: str | None, metric: str, mode: str
) -> list[StoredCheckpoint]:
    """`newest` and what it descends from in its stage, by their own score for `metric`: the best first.

    `name` is its folder, or None if it is not stored. No file is read, so a download may yet find damage.
    """
    line = []
    ceiling, step = name or newest.parent, newest.step + bool(name)
    for found in store.run.newest_first() if ceiling else ():
        # What lies between a commit and its parent was passed over. Where the parent is gone, the steps tell.
        if not found.usable or found.step is None or names.order(found.name) > names.order(str(ceiling)):
            continue
        if found.name != ceiling and (gone := names.parse(str(ceiling))):
            step = min(step, gone.step)
        if found.contents.stage != newest.stage or (found.name != ceiling and found.step >= step):
            continue
        line.append(found)
        ceiling, step = found.contents.parent if found.status == "committed" else found.name, found.step
        if ceiling is None:
            break
    return _ranked(line, metric, mode)


def locate(store: CheckpointStore, step: int, name: str | None, stage: int | None) -> StoredCheckpoint | None:
    """The checkpoint in the folder `name`, which may be damaged; with no name, the newest usable one of a step."""
    if name:
        return catalog.inspect(store.remote, name, [name]) if store.remote.children(name) else None
    same = (found for found in store.newest_first() if found.usable and found.step == step)
    return next((found for found in same if stage in (None, found.contents.stage)), None)


def _ranked(newest_first: Iterable[StoredCheckpoint], metric: str, mode: str) -> list[StoredCheckpoint]:
    """Those with a score of their own, the best first. A tie goes to the earlier step, as it does in the Trainer."""
    sign = 1 if mode == "min" else -1
    scored = [
        (score, found) for found in newest_first if (score := scores.own_score(found.contents, metric)) is not None
    ]
    return [found for _, found in sorted(scored, key=lambda pair: (sign * pair[0], pair[1].contents.step))]
