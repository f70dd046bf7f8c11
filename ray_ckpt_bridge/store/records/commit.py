"""The order of writes that makes a checkpoint whole or absent."""

import json
from collections.abc import Mapping
from contextlib import suppress

from ...core import manifest as manifests
from ...core import names
from ...core.errors import DamagedCheckpointError, IncompleteCheckpointError, StorageError, SupersededError
from ...core.manifest import Manifest
from ...core.names import Claim
from ...core.units import some
from ..backends.backend import Transient, join
from ..transfer.remote import Remote
from ..transfer.upload import in_parts
from . import claims

INTENT = ".uploading"


def announce(run: Remote, claim: Claim, name: str, folder: str, sizes: Mapping[str, int]) -> None:
    """Before any upload: note which files go in parts, as MinIO lists open uploads only by their exact key."""
    if unsafe := [ascii(path) for path in sizes if not names.is_safe_path(path)]:
        raise IncompleteCheckpointError(
            f"Cannot store {some(unsafe)} in {run.uri(name)}. Rename such files: a path must be UTF-8, with no "
            "backslash or drive letter."
        )
    claims.check(run, claim)
    if keys := [join(folder, path) for path, size in sizes.items() if in_parts(run, size)]:
        run.write(join(name, INTENT), json.dumps(keys).encode())


def announced(run: Remote, name: str) -> list[str]:
    with suppress(ValueError, TypeError, RecursionError):
        keys = json.loads(run.read(join(name, INTENT), manifests.MAX_BYTES) or b"[]")
        return [join(name, key) for key in keys if names.is_safe_path(key)]
    return []


def commit(run: Remote, claim: Claim, name: str, manifest: Manifest) -> None:
    """After every upload: write the manifest, if this attempt still owns the run."""
    key = join(name, names.MANIFEST)
    data = manifests.dumps(manifest)
    if len(data) > manifests.MAX_BYTES:
        raise IncompleteCheckpointError(
            f"The manifest of step {manifest.step} would exceed {manifests.MAX_BYTES >> 20} MiB, with "
            f"{len(manifest.files)} files. Save fewer files, or log smaller metrics."
        )
    try:
        manifests.loads(data, run.uri(key))
    except DamagedCheckpointError as error:
        raise IncompleteCheckpointError(
            f"Step {manifest.step} was not committed, as it could not have been read back. {error}"
        ) from None
    if problems := size_problems(run, name, manifest):
        problem = f"Step {manifest.step} was not committed: after its upload, {problems[0]}."
        raise StorageError(problem, "Check the store.", "inconsistent")
    parent = name.rpartition("/")[0]
    siblings = run.children(parent)
    claims.check(run, claim)
    for other in siblings:  # listed before the check, so a folder with a greater claim must have been copied in
        if (ours := names.parse(other)) and ours.claim > claim and other + names.OUTRANKED not in siblings:
            run.write(join(parent, other + names.OUTRANKED), b"")
    run.write(key, data)
    try:
        claims.check(run, claim)
    except SupersededError:
        run.delete(key)
        raise
    if any(in_parts(run, entry.size) for entry in manifest.files):
        with suppress(Transient, StorageError):  # an extra file harms nothing
            run.backend.delete(join(name, INTENT))


def size_problems(run: Remote, name: str, manifest: Manifest) -> list[str]:
    """Files that are missing or of the wrong size, from one listing."""
    folder = join(name, manifest.folder)
    stored = run.walk(folder)
    problems = []
    for entry in manifest.files:
        where = run.uri(join(folder, entry.path))
        if entry.path not in stored:
            problems.append(f"{where} is missing")
        elif stored[entry.path].size != entry.size:
            problems.append(f"{where} has {stored[entry.path].size} bytes instead of {entry.size}")
    return problems
