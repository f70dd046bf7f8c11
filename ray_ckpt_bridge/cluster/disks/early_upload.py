"""The upload of a staged save's large files while they are being written, each block as soon as it is there.

It rests on a forecast of each file's size, and on writers that only append. Neither is trusted: what was sent counts
only if it equals the finished file.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ...core import layouts
from ...core.log import logger
from ...core.manifest import FileEntry, Manifest
from ...core.units import some
from ...state.staging.stager import Staged
from ...store.backends.backend import join
from ...store.records import commit
from ...store.transfer.blocks import GrowingFolder
from ...store.transfer.reuse import Reuse
from ...store.transfer.upload import upload_reusing
from ..group import Group
from ..run import Run
from . import redacting
from .disk import Disk


@dataclass
class EarlyUpload:
    sizes: dict[str, int] = field(default_factory=dict)  # as forecast
    stop: threading.Event = field(default_factory=threading.Event)
    sent: "Future[tuple[list[FileEntry], Reuse]]" = field(default_factory=Future)

    def result(self, entry_of: Callable[[str], FileEntry], sizes: Mapping[str, int], reuse: Reuse) -> list[FileEntry]:
        """Once the files are whole, and this rank is to store `sizes`. Returns those that are stored."""
        if not self.sizes:
            return []
        if self.sizes.items() <= sizes.items():
            hashes = {path: entry_of(path).blocks for path in self.sizes}
            entries, learnt = self.sent.result()
            if hashes == {entry.path: entry.blocks for entry in entries}:
                reuse.merge(learnt)
                return entries
        self.stop.set()
        self.sent.exception()
        logger.info(f"Sending {some([*self.sizes])} again: what was sent during the write is not the finished file.")
        return []


@contextmanager
def uploading_early(
    group: Group, run: Run, disk: Disk, name: str, draft: Manifest, staged: Staged, reuse: Reuse
) -> Iterator[EarlyUpload]:
    """All ranks call it, around the write and the commit. No rank enters before every leader has linked its files."""
    remote, early, step, folder = run.store(group).remote, EarlyUpload(), draft.step, draft.folder

    def announce(shares: list[dict[str, int]]) -> str:
        if sizes := {path: size for share in shares for path, size in share.items()}:
            commit.announce(remote, run.claim, name, folder, sizes)
        return join(name, folder)

    for path, forecast in staged.forecasts.items():
        # `plan.assign` gives a shard to its owner, and any other file to rank 0 if its disk has one.
        if (layouts.owner(path) or 0) == group.rank and not redacting.has_credentials(path, forecast.pickle):
            with suppress(Exception):  # the write itself will say what is wrong
                early.sizes[path] = forecast.size()
    place = remote.below(group.agree(f"link step {step}", early.sizes, announce))
    early.sizes = {path: size for path, size in early.sizes.items() if not (disk.upload_folder / path).exists()}
    with ThreadPoolExecutor(1, thread_name_prefix="ray-ckpt-send") as thread:
        if early.sizes:
            source = GrowingFolder(disk.unfinished(step).absolute(), disk.upload_folder.absolute())
            work = partial(upload_reusing, source, early.sizes, group.rank, reuse)
            early.sent = thread.submit(
                run.agent.run, work, sum(early.sizes.values()), place, group.keep_alive, early.stop
            )
        try:
            yield early
        finally:
            early.stop.set()
