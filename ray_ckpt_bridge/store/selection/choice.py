"""Find the checkpoint that a `Selector` means, or the checkpoints that a resume should try."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from ...core import layouts, names
from ...core.errors import CheckpointNotFoundError, DamagedCheckpointError, ResumeError
from ...core.log import logger
from ...core.units import some
from .. import catalog
from ..catalog import StoredCheckpoint
from ..records import claims
from ..run_folder import RunFolder
from . import history, ranking
from .selector import Selector

Warn = Callable[[str], None]
MAX_CATCH_UP = 10  # each report can cost Ray's polling interval of 2 s


class Choice:
    """Checkpoints to try, newest first, and then kept ones. `next` gives None only if a fresh start is right."""

    def __init__(
        self,
        store: RunFolder,
        listed: list[str] | None = None,
        *,
        stage: int | None = None,
        to_train: bool = False,
        first_start: bool = True,
        on_fallback: Callable[[], None] = lambda: None,
        only: Callable[[], StoredCheckpoint] | None = None,
    ) -> None:
        """`stage` admits only the commits of one `train()` call; `to_train` only those that training can go on from.

        `only` finds the one acceptable checkpoint, and turns falling back off.
        """
        self._only = only
        self._store, self._listed, self._stage, self._to_train = store, listed, stage, to_train
        self._first_start, self._on_fallback = first_start, on_fallback
        self.damage: dict[str, str] = {}
        self._remaining = self._walk()

    def next(self) -> StoredCheckpoint | None:
        return self._only() if self._only else next(self._remaining, None)

    def reject(self, found: StoredCheckpoint, problem: str) -> None:
        """Skip a checkpoint that could not be fetched."""
        if self._only:
            raise DamagedCheckpointError(f"{found.uri} is damaged: {problem}. `ray-ckpt verify` shows what is intact.")
        if found.name and not self._store.remote.children(found.name) and not self._is_listed_now(found.name):
            self._remaining = self._walk()  # retention deleted it meanwhile, so there is a newer one
        else:
            self._record_damage(found, problem)

    def _is_listed_now(self, name: str) -> bool:
        return name in (self._store.listed_by_ray() or ())

    def _is_first_start(self) -> bool:
        """If folders were copied into the run, its first attempt has a number above 1."""
        return self._first_start or len(claims.listed(self._store.remote)) == 1

    def _record_damage(self, found: StoredCheckpoint, problem: str) -> None:
        self.damage[found.name] = problem
        self._on_fallback()
        logger.warning(f"DAMAGED checkpoint {found.uri}: {problem}. Trying the one before it.")

    def _in_order(self) -> Iterator[StoredCheckpoint]:
        """Kept copies come last, so that deleting checkpoints rolls a run back.

        From the first commit of another stage on, kept copies and originals are merged by age: a finished stage is
        never rolled back, and retention may have deleted its last checkpoint but not its best.
        """

        def kept() -> list[StoredCheckpoint]:
            return [found for found in self._store.kept()[::-1] if found.status != "incomplete"]

        live = history.comparable(self._store.newest_first(self._listed))
        for found in live:
            if self._stage is not None and found.status == "committed" and found.stage != self._stage:
                copies = kept()
                if found.contents.stage < self._stage:  # try the kept copies that are newer than this one first
                    yield from (copy for copy in copies if names.order(copy.name) > names.order(found.name))
                    copies = []
                yield from history.interleaved(chain([found], live), copies)
                return
            yield found
        yield from kept()

    def _walk(self) -> Iterator[StoredCheckpoint]:
        has_commits = has_later = after_earlier = False
        weights_only, unregistered = [], []
        for found in self._in_order():
            has_commits |= found.status == "committed" or (found.status == "damaged" and bool(names.parse(found.name)))
            if found.name in self.damage:
                continue
            if found.status == "damaged":
                self._record_damage(found, str(found.problem).rstrip("."))
            elif not found.usable:
                unregistered += [] if names.parse(found.name) else [found.uri]
            elif (found.status == "unverified" and has_commits) or (
                found.plain and (self._to_train or self._stage is not None)
            ):
                continue
            elif found.plain and self._listed is not None and self._is_first_start():
                logger.warning(f"Not using {found.uri}, which is no Trainer's. To fetch it, pass it to restore().")
                break
            elif self._stage is not None and found.contents.stage < self._stage:
                after_earlier = True
                break
            elif self._stage is not None and found.contents.stage > self._stage:
                has_later = True
            elif self._to_train and not can_resume(found):
                weights_only.append(found.uri)
            else:
                if weights_only:
                    logger.warning(f"Passing over {some(weights_only, 2)}: saved with save_only_model=True.")
                if has_later and found.contents.max_steps and not found.contents.finished:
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
        lost = self._listed or []
        if lost and not after_earlier and self._is_first_start():
            lost = [name for name in lost if names.DEFAULT_FOLDER in self._store.remote.children(name)]
        if lost and not after_earlier:
            raise ResumeError(
                f"Ray lists checkpoints in {uri} ({some(lost, 3)}), but none is a Trainer's that could be resumed. "
                "To start over, use a new run name."
            )

    def unreported(self, chosen: str, known: list[str]) -> list[StoredCheckpoint]:
        """The commits up to `chosen` that are newer than all that Ray knows, oldest first."""
        floor = max((names.order(name) for name in known), default=names.order(""))
        found: list[StoredCheckpoint] = []
        ceiling: str | None = chosen
        for commit in self._store.newest_first(self._listed) if names.order(chosen) > floor else ():
            if ceiling is None or names.order(commit.name) <= floor or len(found) == MAX_CATCH_UP:
                break
            # Commits between a commit and its parent were skipped by an earlier resume.
            if commit.status == "committed" and names.order(commit.name) <= names.order(ceiling):
                ceiling = commit.contents.parent
                if commit.name not in self.damage and not self._store.verify(commit, quick=True):
                    found.append(commit)
        return found[::-1]


def can_resume(found: StoredCheckpoint) -> bool:
    """Weights alone are enough for a run that takes no further step."""
    return found.contents.resumable or (found.contents.finished and layouts.is_replicated(found.contents.layout))


def latest(store: RunFolder, warn: Warn = logger.warning) -> StoredCheckpoint | None:
    passed: list[StoredCheckpoint] = []

    def then_kept() -> Iterator[StoredCheckpoint]:
        yield from history.comparable(store.newest_first())
        yield from store.kept()[::-1]

    for found in then_kept():
        if found.usable:
            for newer in passed:
                warn(f"Taking {found.label}, because a newer checkpoint is {newer.status}: {newer.problem}")
            return found
        if store.is_export and found.status == "damaged":
            raise DamagedCheckpointError(
                f"The newest export is damaged: {found.problem} Export again, or name an earlier version's folder."
            )
        # Ray does not list exports, so one that has lost its manifest looks like an unfinished upload.
        passed += [found] if found.status == "damaged" or store.is_export else []
    if passed and not store.is_export:
        raise DamagedCheckpointError(f"No checkpoint of {store.uri} is usable. The newest: {passed[0].problem}")
    return None


def get(store: RunFolder, selector: Selector, warn: Warn = logger.warning) -> StoredCheckpoint:
    """The result may be damaged or incomplete: an older save of the same step would be another model.

    To select an export, pass `store.export(name)` as the store.
    """
    assert selector.export is None or store.is_export
    step, best, stage, kept = selector.step, selector.best, selector.stage, selector.kept
    if kept is not None:
        copies, aside = kept_as(store, kept), store.set_aside()
        copies = [found for found in copies if found.folder not in aside] or copies
        return next((found for found in copies[::-1] if found.status != "incomplete"), copies[-1])
    if step is None and not best and stage is None and (found := latest(store, warn)):
        return found
    live, copies = store.list(), store.kept()
    everything = history.merged(live, copies) if step is not None else history.current(live, copies)
    if stage is not None:
        everything = history.of_stage(everything, stage) or in_stage(store, history.merged(live, copies), stage)
    if best and (found := ranking.best_of(everything)):
        return found
    checkpoints = [*history.comparable(everything[::-1])]
    if step is None and not best and stage is not None:
        for found in (found for found in checkpoints if found.status != "incomplete"):
            return found
    if step is not None:
        history.refuse_if_ambiguous(checkpoints[::-1], step)
        matching = [found for found in checkpoints if found.step == step]
        unknown = [found for found in checkpoints if found.step is None and found.status == "damaged"]
        for found in [*(found for found in matching if found.status != "incomplete"), *unknown, *matching]:
            return found
    usable = [found for found in checkpoints if found.usable]
    if not usable:
        raise checkpoints[0].never_committed() if checkpoints else store.not_found()
    wanted = f"checkpoint of step {step}" + ("" if stage is None else f" in stage {stage}")
    if best:
        named = usable[0].contents.best_step
        wanted = "best checkpoint, as " + ("no metric ranks them" if named is None else f"step {named} is not there")
    steps = sorted({found.step for found in usable if found.step is not None}, reverse=True)
    hint = f"Its steps: {some(steps, 20)}." if steps else "Ray was told no steps: name one checkpoint's folder."
    raise CheckpointNotFoundError(f"{store.uri} has no {wanted}. {hint}")


def in_stage(store: RunFolder, checkpoints: Sequence[StoredCheckpoint], stage: int) -> list[StoredCheckpoint]:
    """Those of `checkpoints` that may belong to the stage. It is an error if a run with checkpoints has none."""
    if checkpoints and not (found := history.of_stage(checkpoints, stage)):
        known = sorted({each.stage for each in checkpoints if each.stage is not None})
        raise CheckpointNotFoundError(f"{store.uri} has no stage {stage}. Its stages, counted from 0: {some(known)}.")
    return found if checkpoints else []


def kept_as(store: RunFolder, name: str) -> list[StoredCheckpoint]:
    """The copies under one name, oldest first; an error if there are none."""
    if copies := catalog.kept(store.remote, name):
        return copies
    if not store.run.exists():
        raise store.not_found()
    known = [each for each in store.remote.children(names.KEPT) if store.remote.children(f"{names.KEPT}/{each}")]
    if len(alike := [each for each in known if each.casefold() == name.casefold() and each != name]) == 1:
        raise CheckpointNotFoundError(f"{store.remote.uri()} keeps nothing as {name!r}. Did you mean {alike[0]!r}?")
    have = f"It keeps: {some(known, 20)}." if known else "It has no kept checkpoints."
    raise CheckpointNotFoundError(f"{store.remote.uri()} keeps nothing as {name!r}. {have}")


def exactly(store: RunFolder, selector: Selector, warn: Warn = logger.warning) -> StoredCheckpoint:
    """As `get`, but the result is usable."""
    return get(store, selector, warn).require_usable()


def latest_of(checkpoints: Sequence[StoredCheckpoint]) -> StoredCheckpoint | None:
    """The newest usable one of `checkpoints`, which are oldest first."""
    return next((found for found in history.comparable(checkpoints[::-1]) if found.usable), None)
