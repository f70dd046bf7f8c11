"""`ray-ckpt doctor`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from ...core.errors import StorageError
from ...core.manifest import block_size_for
from ...core.versions import bad_mixes
from ...store import probe
from ...store.backends.backend import Parts, Transient
from ...store.checkpoints import CheckpointStore
from ...store.installed import installed_versions
from ...store.transfer import blocks
from ...store.transfer.local_disk import disk_errors
from ...store.transfer.remote import Remote
from ...store.transfer.upload import upload
from .. import facts, output
from ..exits import Exit
from ..options import Endpoint, Json, Profile

Level = Literal["ok", "warning", "error"]
_BASICS = "write, list, read"
_LIFECYCLE = "or give the bucket a lifecycle rule that aborts incomplete multipart uploads after a day."


class Finding(NamedTuple):
    check: str
    level: Level
    detail: str | None = None
    remedy: str | None = None


def doctor(
    uri: Annotated[str, typer.Argument(metavar="URI", help="The storage_path, as an s3:// URI or a path.")],
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> Exit:
    """Try the storage and check the installed versions.

    Tries each operation that a run needs under URI, and cleans up. Exits 1 on an error, and 0 on warnings alone.
    """
    store = CheckpointStore(uri, endpoint_url=endpoint_url, profile=profile)
    versions = installed_versions()
    findings = [*_storage(store.remote), *_versions(versions)]
    errors, warnings = (sum(finding.level == level for finding in findings) for level in ("error", "warning"))
    if as_json:
        listed = [finding._asdict() for finding in findings]
        output.data({"uri": store.remote.uri(), "ok": not errors, "findings": listed, "versions": versions})
    else:
        rows: list[list[output.Cell]] = []
        for check, level, detail, remedy in findings:
            rows.append([facts.status(level), check, detail or ""])
            rows += [["", "", f"Remedy: {remedy}"]] if remedy else []
        output.table(None, rows)
    output.note(f"{store.remote.uri()}: {output.count(errors, 'error')}, {output.count(warnings, 'warning')}.")
    return Exit.DAMAGED if errors else Exit.OK


def _versions(installed: Mapping[str, str]) -> Iterator[Finding]:
    mixes = bad_mixes(installed)
    absent = [name for name in ("ray", "transformers", "torch") if name not in installed]
    for mix in mixes:
        yield Finding("versions", "error" if mix.fatal else "warning", mix.problem, mix.remedy)
    if absent:
        detail = f"Not installed here, so not checked: {', '.join(absent)}."
        yield Finding("versions", "warning", detail, "Run `ray-ckpt doctor` in the environment that trains.")
    if not mixes and not absent:
        yield Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in installed.items()))


def _storage(remote: Remote) -> list[Finding]:
    findings: list[Finding] = []
    probed: list[str] = []

    def attempt(check: str, level: Level, remedy: str, call: Callable[[], None]) -> None:
        try:
            call()
        except StorageError as error:
            findings.append(_failed(check, level, error, remedy))
            if error.code == "unreachable":
                raise _OutOfReach from error  # every further check would wait as long
        else:
            findings.append(Finding(check, "ok"))

    def while_it_exists(key: str) -> None:
        findings.append(Finding(_BASICS, "ok"))
        folder = remote.below(key.rpartition("/")[0])
        probed.append(folder.uri())
        parts = folder.backend.parts
        check = "multipart upload, ranged read" if parts else "large file, ranged read"
        attempt(check, "error", "", lambda: _round_trip(folder))
        if parts:
            remedy = f"Allow s3:ListBucketMultipartUploads, so that `ray-ckpt gc` finds abandoned uploads, {_LIFECYCLE}"
            left = _OpenUpload(folder, parts)
            with suppress(_NotBegun):
                attempt("list open uploads", "warning", remedy, left.list)
                attempt("abort an upload", "warning", f"Allow s3:AbortMultipartUpload, {_LIFECYCLE}", left.abort)

    with _leaving_no_folders(remote):
        try:
            probe.probe(remote.backend, while_it_exists)
        except _OutOfReach:
            findings[-1] = findings[-1]._replace(level="error")
            findings.append(Finding("delete", "warning", "Not tried.", f"Remove {probed[0]} if it is there."))
        except StorageError as error:
            failed = _failed("delete" if probed else _BASICS, "error", error)
            findings.append(failed._replace(remedy=f"{failed.remedy} Then remove {probed[0]}.") if probed else failed)
        else:
            findings.append(Finding("delete", "ok"))
    return findings


class _OutOfReach(Exception):
    """The store stopped answering between two checks."""

    code = "unreachable"  # makes the probe skip its cleanup, which would only wait again


class _NotBegun(Exception):
    """No upload could be opened, which the check of multipart uploads has reported."""


def _failed(check: str, level: Level, error: StorageError, remedy: str = "") -> Finding:
    """`remedy` applies if the store refused. After an outage, the error's own remedy is shown."""
    advice = error.remedy if error.code == "unreachable" else remedy or error.remedy
    return Finding(check, level, output.for_stderr(error.problem), advice or "Check the store and its policy.")


def _round_trip(folder: Remote) -> None:
    """Send the smallest file that goes in two parts the way a save does, and read it the way a resume does."""
    size = block_size_for(0) + 1024
    with disk_errors(Path(tempfile.gettempdir()), size, "hold a trial file"), tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "large").write_bytes(os.urandom(size))
        entries = upload(folder, Path(scratch), {"large": size})
    if problems := blocks.check(folder, entries):
        remedy = "Check for a proxy or cache in front of the store that changes objects."
        raise StorageError(f"{problems[0]}.", remedy, "inconsistent")


class _OpenUpload:
    """An upload left open, as a killed worker leaves one for `ray-ckpt gc`."""

    def __init__(self, folder: Remote, parts: Parts) -> None:
        self.folder, self.parts, self.uri = folder, parts, folder.uri("open")

    def list(self) -> None:
        try:
            self.upload = self.folder.retry(f"upload {self.uri}", lambda: self.parts.begin("open"))
        except StorageError as error:
            if error.code == "unreachable":
                raise
            raise _NotBegun from error
        listed = self.folder.retry(f"list the uploads of {self.uri}", lambda: self.parts.open_uploads("open"))
        if not any(found.key == self.upload.key for found in listed):
            raise StorageError(f"The store does not list the open upload of {self.uri}")

    def abort(self) -> None:
        try:
            self.folder.retry(f"abort the upload of {self.uri}", lambda: self.parts.abort(self.upload))
        except StorageError:
            with suppress(Transient, StorageError):  # a completed upload can be deleted like any file
                self.parts.complete(self.upload, [self.parts.put_part(self.upload, 1, b"x")], 1)
            raise


@contextmanager
def _leaving_no_folders(remote: Remote) -> Iterator[None]:
    """A write to a local path makes the folders above it, which a mistyped path must not leave behind."""
    root = Path(remote.uri())
    is_local = getattr(remote.backend, "is_local", False)
    made = [path for path in (root, *root.parents) if is_local and not os.path.lexists(path)]
    try:
        yield
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()
