"""Find and delete what unfinished saves and copies left in a run's folder."""

import posixpath
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ..core import names
from ..core.errors import StorageError
from ..core.names import folder_holding
from . import catalog
from .backends import temporary
from .backends.backend import OpenUpload, Stat, join
from .records import claims, commit, ray_list
from .transfer.remote import Remote


@dataclass(frozen=True)
class Garbage:
    folders: dict[str, int] = field(default_factory=dict)  # size by path below the run
    uploads: list[OpenUpload] = field(default_factory=list)
    files: tuple[tuple[str, int], ...] = ()  # the paths and sizes of temporary files outside those folders

    def __bool__(self) -> bool:
        return bool(self.folders or self.uploads or self.files)


def find(run: Remote, quick: bool = False) -> Garbage:
    """Folders with no manifest that Ray does not list, from superseded attempts and from copies that were killed.

    A superseded attempt deletes any manifest that it writes, so only a copy in progress could still commit its folder.
    `quick` looks only for superseded attempts' folders, and so does not list every file.
    """
    attempts = claims.listed(run)
    stored = {} if quick else {path: stat for path, stat in run.walk("").items() if temporary.is_temporary(path)}
    if not (attempts or stored):
        return Garbage()
    known = ray_list.read(run)  # raises if unreadable, as garbage could then not be told from damage
    listed = set(known.names if known else ())
    abandoned = {path for path, stat in stored.items() if temporary.is_abandoned(path, stat)}

    def is_superseded(path: str) -> bool:
        ours = names.parse(posixpath.basename(path))
        return ours is not None and ours.claim in attempts[:-1] and not names.kept_as(path)

    # A folder that Ray named may be whole without a manifest, so only a copy's marker shows that it is not.
    killed = {folder_holding(path) for path in abandoned if _is_marker(path) or _has_our_name(folder_holding(path))}
    killed -= {folder_holding(path) for path in stored.keys() - abandoned}
    candidates = sorted({*filter(is_superseded, claims.folders(run)), *killed} - listed)
    contents = {path: run.walk(path) for path in candidates if names.MANIFEST not in run.children(path)}
    folders = {path: sum(stat.size for stat in each.values()) for path, each in contents.items() if _is_abandoned(each)}

    uploads: set[OpenUpload] = set()
    if parts := run.backend.parts:
        # A role may lack the right to list uploads; the bucket's lifecycle rule then removes them.
        with suppress(StorageError):
            for prefix in ["", *(key for path in folders for key in commit.announced(run, path))]:
                uploads.update(run.retry(f"list uploads in {run.uri()}", partial(parts.open_uploads, prefix)))
    uploading = {folder_holding(upload.key) for upload in uploads}
    superseded = filter(is_superseded, uploading - folders.keys())
    dead = {*folders, *(path for path in superseded if not _is_being_copied(run.walk(path)))}
    elsewhere = [path for path in sorted(abandoned) if folder_holding(path) not in folders]
    files = tuple((path, stored[path].size) for path in elsewhere if _is_leftover(run, path, listed))
    return Garbage(folders, sorted(upload for upload in uploads if folder_holding(upload.key) in dead), files)


def collect(run: Remote, garbage: Garbage) -> None:
    if parts := run.backend.parts:
        for upload in garbage.uploads:
            run.retry(f"abort the upload of {run.uri(upload.key)}", partial(parts.abort, upload))
    for path in garbage.folders:
        if _is_abandoned(run.walk(path)):  # a copy may have resumed since `find`
            run.delete_folder(path)
            while path := posixpath.dirname(path):
                run.drop_if_empty(path)
    for path, _ in garbage.files:
        run.delete(path)


def abort_uploads(run: Remote, folder: str) -> None:
    """Abort the multipart uploads that a save or a copy into this folder left open."""
    if parts := run.backend.parts:
        with suppress(StorageError):  # as in `find`
            for key in commit.announced(run, folder):
                for upload in run.retry(f"list uploads in {run.uri()}", partial(parts.open_uploads, key)):
                    run.retry(f"abort the upload of {run.uri(upload.key)}", partial(parts.abort, upload))


def _is_abandoned(contents: Mapping[str, Stat]) -> bool:
    return names.MANIFEST not in contents and not _is_being_copied(contents)


def _is_being_copied(contents: Mapping[str, Stat]) -> bool:
    return any(temporary.is_marker(path) and not temporary.is_abandoned(path, stat) for path, stat in contents.items())


def _is_leftover(run: Remote, path: str, listed: Collection[str]) -> bool:
    """Whether a file with a temporary name is ours to delete. A user's folder or a checkpoint may hold one too."""
    folder = folder_holding(path)
    if folder in (path, names.ATTEMPTS):
        return True
    if not (folder in listed or names.is_checkpoint(posixpath.basename(folder))):
        return False
    found = catalog.inspect(run, folder, ())
    if found.status == "committed":
        return all(path != join(folder, found.contents.folder, entry.path) for entry in found.contents.files)
    return found.status != "damaged"


def _is_marker(path: str) -> bool:
    return temporary.is_marker(path) and posixpath.dirname(path) == folder_holding(path)


def _has_our_name(folder: str) -> bool:
    return names.parse(posixpath.basename(folder)) is not None
