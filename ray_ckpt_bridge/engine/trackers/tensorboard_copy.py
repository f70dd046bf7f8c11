"""TensorBoard's events, copied from rank 0's disk into the run's folder as they are written.

All attempts' files lie in one folder, so TensorBoard shows them as one run. Each attempt begins with TensorBoard's own
mark of a restart, which hides what earlier attempts logged from that step on.
"""

import json
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...cluster.run import Run
from ...core import names
from ...core.secrets import pickled_secrets
from ...store.backends.backend import join
from ...store.records.periodic import Periodic
from ...store.transfer.remote import Remote
from ...store.transfer.retry import Retrier

_PER_OBJECT = 256 << 10  # bytes, after which an object is never written again
_HEAD, _TAIL = 12, 4  # around each record: its length with a checksum, and its own checksum
_copied: dict[Path, int] = {}  # how far this process has read each file. A later stage may log to the same folder.


class TensorBoardCopy:
    def __init__(self, run: Run, folder: str, first_step: int, settings: list[Any], number: int = 0) -> None:
        """`first_step` is the first that this attempt logs, or 0. No event with a secret of `settings` is copied."""
        self._remote = Remote(run.store(None).remote.backend, Retrier(0))
        below = [f"stage-{run.stage}" * bool(run.stage), f"logger-{number}" * bool(number)]
        self._prefix = join(names.TENSORBOARD, *below, f"events.out.tfevents.{run.claim.attempt:06d}")
        self.folder, self._first_step, self._since = Path(folder).absolute(), first_step, run.began
        texts = [
            each if isinstance(each, str) else each.decode("latin-1") for each in pickled_secrets.found_on(settings)
        ]
        self._secrets = {form.encode(errors="replace") for text in texts for form in (text, json.dumps(text)[1:-1])}
        self._number, self._data, self._stored = 1, bytearray(_mark_of_a_restart(first_step)), 0
        self.writes = Periodic(self._write, "TensorBoard's files")
        self.writes.start()

    def _write(self) -> None:
        if len(self._data) >= _PER_OBJECT:  # its write has failed: read no more until the store is back
            self._store()
        for path in sorted(self.folder.glob("*tfevents*")):
            if path in _copied or path.stat().st_mtime >= self._since:
                for record in _new_records(path):
                    self._data += record if self._may_copy(record) else b""
                    if len(self._data) >= _PER_OBJECT:
                        self._store()
        self._store()

    def _may_copy(self, record: bytes) -> bool:
        """After a resume, an event of step 0, as from an evaluation before training, would hide its whole curve."""
        has_a_step = record[_HEAD + 9 : _HEAD + 10] == b"\x10"  # the field after the time
        return (has_a_step or not self._first_step) and not any(secret in record for secret in self._secrets)

    def _store(self) -> None:
        if len(self._data) > self._stored:
            self._remote.write(f"{self._prefix}.{self._number:06d}", bytes(self._data))
            if len(self._data) >= _PER_OBJECT:
                self._number, self._data = self._number + 1, bytearray()
            self._stored = len(self._data)


def is_wanted(run: Run, folder: object) -> bool:
    """Not for a folder that is in a bucket, or in the run's own folder, and so outlives its node."""
    if not folder or "://" in str(folder):
        return False
    return not Path(str(folder)).resolve().is_relative_to(Path(run.uri).resolve())


def _new_records(path: Path) -> Iterator[bytes]:
    """The whole ones."""
    with path.open("rb") as file:
        at, size = file.seek(_copied.setdefault(path, 0)), path.stat().st_size
        while len(head := file.read(_HEAD)) == _HEAD:
            rest = struct.unpack_from("<Q", head)[0] + _TAIL
            if at + _HEAD + rest > size:
                return
            _copied[path] = at = at + _HEAD + rest
            yield head + file.read(rest)


def _mark_of_a_restart(step: int) -> bytes:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory() as folder:
        SummaryWriter(folder, purge_step=step).close()
        return b"".join(path.read_bytes() for path in Path(folder).iterdir())
