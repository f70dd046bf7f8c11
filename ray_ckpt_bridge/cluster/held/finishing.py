"""The upload of a checkpoint whose workers have died. The first agent that has its manifest does it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ...core import names
from ...core.errors import BridgeError
from ...core.log import logger
from ...store import garbage
from ...store.backends.backend import join
from ...store.records import commit
from ...store.transfer.peers import Peer
from ...store.transfer.remote import Remote, no_progress
from ...store.transfer.upload import copy_files
from . import holders


@dataclass
class Upload:
    open_run: Callable[[], Remote]
    timeout: float
    are_running: list[Callable[[], bool]] = field(default_factory=list)  # its workers on this node
    stop: threading.Event = field(default_factory=threading.Event)
    _thread: threading.Thread | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._thread) and not self.stop.is_set()

    def start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=work, name="ray-ckpt-finish", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self.stop.set()
        if self._thread:
            self._thread.join(5)  # one that is stuck cannot commit, as its claim is no longer the greatest


def finish(name: str, upload: Upload, own: Peer, agents: list[Peer]) -> None:
    """Each agent that holds a part runs it, and so stays until the upload has ended."""
    stop, deadline = upload.stop, threading.Timer(upload.timeout, upload.stop.set)
    deadline.daemon = True
    try:
        while any(is_running() for is_running in upload.are_running) and not stop.wait(0.25):
            pass
        deadline.start()
        while not stop.is_set() and (first := next((each for each in agents if _can_commit(each, name)), None)):
            if first == own and _upload(name, upload, agents):
                holders.ask_all(agents, "drop", [name])
            stop.wait(1)
    except BridgeError as error:
        if not stop.is_set():
            logger.warning(f"The workers died during the upload of {name}, and it could not be finished. {error}")
    finally:
        stop.set()
        deadline.cancel()


def _can_commit(agent: Peer, name: str) -> bool:
    _, is_open, keys = holders.ask_all([agent], "list").get(holders.address_of(agent), {}).get(name, (None, False, ()))
    return is_open and join(name, names.MANIFEST) in keys


def _upload(name: str, upload: Upload, agents: list[Peer]) -> bool:
    """Says whether the checkpoint is committed. If not, the next attempt needs the nodes' copy."""
    run, saved = upload.open_run(), names.parse(name)
    assert saved
    if names.MANIFEST in run.children(name):
        return True
    found = holders.merged(holders.ask_all(agents, "list"))
    source = holders.open_held({name: found[name].holders} if name in found else {}, agents[0].secret)
    manifest = holders.whole_manifest(source, name)
    folder = join(name, manifest.folder)
    garbage.abort_uploads(run, name)
    commit.announce(run, saved.claim, name, manifest.folder, {entry.path: entry.size for entry in manifest.files})
    copy_files(source.below(folder), run.below(folder), manifest.files, no_progress, upload.stop)
    if upload.stop.is_set():
        return False
    commit.commit(run, saved.claim, name, manifest)
    logger.info(f"Saved step {manifest.step} from the nodes' copy, as its workers had died: {run.uri(name)}")
    return True
