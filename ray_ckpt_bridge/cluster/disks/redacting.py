"""What frameworks write of a job's arguments is stored without the credentials among them."""

import re
import shutil
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from ...core import layouts
from ...core.log import logger
from ...core.manifest import MIB, Manifest
from ...core.secrets import credentials, pickled_secrets
from ...store.transfer.local_disk import disk_errors
from ...store.transfer.remote import Progress

_JSON = re.compile(r"(\w+_)?(config|args|arguments|hparams)\.json")
_DEEPSPEEDS = re.compile(r"\w*mp_rank_\d+_(model|optim)_states\.pt")  # each holds its whole configuration


@cache
def log_once(where: str) -> None:
    logger.info(f"The credentials in {where} are not stored. docs/format.md says what counts as one.")


def of_manifest(manifest: Manifest) -> Manifest:
    configs = {name: credentials.cleaned_json(text) or text for name, text in manifest.configs.items()}
    return replace(manifest, configs=configs, metrics=credentials.cleaned(manifest.metrics))


@contextmanager
def copies(source: Path, paths: Iterable[str], progress: Progress) -> Iterator[tuple[Path, dict[str, int]]]:
    """A folder on the same disk with a clean copy of each file that needs one, and their sizes."""
    scratch = source / f".ray-ckpt-clean-{uuid.uuid4().hex}"
    try:
        made = [path for path in paths if _copy(source / path, scratch / path, progress)]
        yield scratch, {path: (scratch / path).stat().st_size for path in made}
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def has_credentials(path: str, pickled: bytes) -> bool:
    """Whether `copies` will replace an archive of `torch.save` that holds this pickle."""
    key = "ds_config" if _DEEPSPEEDS.fullmatch(name := Path(path).name) else None
    return bool((key or name == layouts.ARGUMENTS) and pickled_secrets.without_secrets(pickled, key))


def _copy(file: Path, to: Path, progress: Progress) -> bool:
    if _JSON.fullmatch(file.name) and (text := credentials.cleaned_json(file.read_bytes())):
        with _writing(to, len(text)):
            to.write_text(text)
        return True
    key = "ds_config" if _DEEPSPEEDS.fullmatch(file.name) else None
    if not ((key or file.name == layouts.ARGUMENTS) and zipfile.is_zipfile(file)):
        return False
    with zipfile.ZipFile(file) as archive:
        pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        clean = {name: data for name in pickles if (data := pickled_secrets.without_secrets(archive.read(name), key))}
        if clean:
            with _writing(to, file.stat().st_size):
                _copy_archive(archive, to, clean, progress)
    return bool(clean)


@contextmanager
def _writing(file: Path, size: int) -> Iterator[None]:
    log_once(file.name)
    with disk_errors(file.parent, size, f"copy {file.name} without its credentials"):
        file.parent.mkdir(parents=True, exist_ok=True)
        yield


def _copy_archive(archive: zipfile.ZipFile, to: Path, changed: dict[str, bytes], progress: Progress) -> None:
    with zipfile.ZipFile(to, "w") as copy:
        for member in archive.infolist():
            header = zipfile.ZipInfo(member.filename)  # with no time, so that equal files have equal copies
            header.file_size = member.file_size
            if member.filename in changed:
                copy.writestr(header, changed[member.filename])
                continue
            with archive.open(member) as old, copy.open(header, "w") as new:
                while chunk := old.read(8 * MIB):
                    progress(new.write(chunk))
