"""A loop's position in its epochs, and in the passes over its loaders."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from ..core.errors import ConfigurationError
from ..core.log import logger
from ..engine.objects import Objects
from .passes import Passes

_EPOCH = "epoch"


class Epochs:
    """All ranks make the same calls."""

    def __init__(self, passes: Passes, objects: Objects, steps: Callable[[], int], rates: Callable[[], Any]) -> None:
        """`steps` counts the optimizers' steps in this process."""
        self._passes, self._objects, self._steps, self._rates = passes, objects, steps, rates
        passes.on_begin, passes.on_first_batch = self._pass_begins, self._end_set_up
        self._loops = 0  # the calls of `epochs` so far
        self._next: dict[str, Any] = {}  # where a resume would go on, outside an epoch
        self._saved: dict[str, Any] | None = None  # until its call of `epochs` comes
        self._setting_up = ExitStack()  # from an epoch's start to its first batch
        self.is_repeating = False  # whether that is of an epoch that a resume has come back into
        self._steps_at_start = 0
        self._ended: tuple[int, Any] | None = None  # the steps and the rates at a save that took this epoch for ended
        self._has_warned = False

    def epochs(self, count: int) -> Iterator[int]:
        loop, self._loops, first, saved = self._loops, self._loops + 1, 0, self._saved
        if saved and loop < saved["loop"]:
            return
        if saved:
            self._saved, first = None, saved["epoch"]
            if saved.get("left") == count:
                logger.info(
                    f"The loop had left its epochs before epoch {first}. To train on, give epochs() another count."
                )
                return
        for epoch in range(first, count):
            self._next = {"loop": loop, "epoch": epoch + 1}
            self._begin(epoch, saved if epoch == first else None)
            try:
                yield epoch
            except GeneratorExit:
                self._next["left"] = count
                self._leave()
                raise
            self._end_set_up()
            self._require_its_end()
            self._leave()

    def _begin(self, epoch: int, saved: dict[str, Any] | None) -> None:
        is_within = bool(saved and saved.get("within"))
        self._passes.epoch_begins(epoch, is_within=is_within)
        self._steps_at_start, self._ended = self._steps(), None
        self._setting_up.enter_context(self._objects.repeats.around(_EPOCH, is_repeated=is_within))
        self.is_repeating = is_within and self._passes.awaits_a_pass()
        if is_within and not self.is_repeating:  # it was saved before its first batch, and simply begins again
            self._setting_up.pop_all()

    def _leave(self) -> None:
        self._setting_up.pop_all()
        self._objects.repeats.forget(_EPOCH)
        self._passes.epoch, self.is_repeating = None, False

    def _pass_begins(self) -> None:
        if not self.is_repeating:
            self._end_set_up()

    def _end_set_up(self) -> None:
        if self.is_repeating and self._steps() != self._steps_at_start:  # which cannot be taken back
            self._setting_up.pop_all()
        self.is_repeating = False
        self._setting_up.close()
        self._objects.resumed()

    def _require_its_end(self) -> None:
        """That nothing which a resume would skip has followed a save."""
        if not self._ended:
            return
        if self._ended[0] != self._steps():
            raise ConfigurationError(
                f"Epoch {self._passes.epoch} trained on after a save outside any loop over batches(), and a resume "
                "would skip the rest of that epoch. Take the batches from batches(loader), and save within that loop "
                "or after the epoch's last one."
            )
        if self._ended[1] != self._rates() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The learning rate or the random state changed between a save and the end of its epoch. A resume "
                "goes on with the next epoch, and misses that. Make the save the last thing in the epoch."
            )

    def record(self) -> dict[str, Any] | None:
        """None for a loop that has not come to `epochs`."""
        if self._passes.epoch is None:
            return self._saved or self._next or None
        if self._ended and self._ended[0] != self._steps():
            self._require_its_end()
        has_trained = self._steps() != self._steps_at_start
        if self._passes.has_ended or (has_trained and not self._passes.has_begun):
            self._ended = self._steps(), self._rates()
            self._objects.repeats.forget(_EPOCH)
            return self._next
        return {**self._next, "epoch": self._passes.epoch, "within": True}

    def load(self, saved: dict[str, Any] | None) -> None:
        if self._loops:
            raise ConfigurationError("resume() comes before epochs(), which goes on in the epoch that it loads.")
        self._saved = saved
        self._next = saved or self._next

    def loaded(self) -> None:
        """Only an epoch that comes again still needs the saved objects."""
        if not (self._saved and self._saved.get("within")):
            self._objects.resumed()
