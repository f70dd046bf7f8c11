"""From what a user typed or gave Ray to a backend."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from threading import Event
from typing import Any
from urllib.parse import parse_qsl, unquote

from ...core.errors import ConfigurationError
from .backend import Backend, join

MAX_URI = 4096
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
# Arrow's URI options that say nothing of where the bucket is.
_IGNORED = {"allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open", "smart_defaults"}


def without_secrets(uri: str) -> str:
    return re.sub(r"(?<=://)[^/?]*@|(?<=://)[^/?@]*:[^?@]*@", "", uri).partition("?")[0]


def opener(filesystem: Any, path: str, *, probed: bool = False) -> Callable[[float, bool], Backend]:
    """Backends for one place, by patience and `translate`. Once one has worked, all wait for credentials."""
    worked = Event()
    if probed:
        worked.set()
    return cache(
        lambda patience, translate: from_filesystem(filesystem, path, patience, translate=translate, worked=worked)
    )


def from_filesystem(
    filesystem: Any, path: str, patience: float, *, translate: bool = True, worked: Event | None = None
) -> Backend:
    """The backend for a `pyarrow.fs` or fsspec filesystem: our S3 client wherever that does the same."""
    from pyarrow import fs as arrow

    from .filesystem import FilesystemBackend, is_s3
    from .fsspec_backend import FsspecBackend
    from .s3 import S3Backend, S3Connection
    from .translate import s3_settings, without_retries

    if not isinstance(filesystem, arrow.FileSystem):
        filesystem = arrow.PyFileSystem(arrow.FSSpecHandler(filesystem))
    filesystem = getattr(getattr(filesystem, "handler", None), "bridged_filesystem", filesystem)
    base = ""
    while isinstance(filesystem, arrow.SubTreeFileSystem):  # what is inside decides how to read and write safely
        base, filesystem, translate = filesystem.base_path + base, filesystem.base_fs, False
    if isinstance(filesystem, arrow.LocalFileSystem) and not base:
        return FilesystemBackend(filesystem, os.path.abspath(path))
    if is_s3(filesystem):
        path = re.sub(r"(?i)^s3a?:/+", "", path)  # s3fs takes a scheme, and Ray folds its slashes
    if translate and (settings := s3_settings(filesystem)):
        return S3Backend(S3Connection(settings, patience, worked), path)
    if type(getattr(filesystem, "handler", None)) is arrow.FSSpecHandler:
        return FsspecBackend(without_retries(filesystem, patience), path, base)
    return FilesystemBackend(filesystem, path, base)


def from_uri(
    uri: str | os.PathLike[str], patience: float, endpoint_url: str | None = None, profile: str | None = None
) -> Backend:
    text = os.fspath(uri).strip()
    if not text or len(text) > MAX_URI or "\0" in text:
        raise ConfigurationError(
            f"A location must be an s3:// URI or a path, of 1 to {MAX_URI} characters; got {len(text)}."
        )
    if re.match(r"(?i)s3[an]?:(?!//)", text):
        raise ConfigurationError(
            "An S3 location starts with s3:// and this one lacks a slash. Pass it as a string: Path() drops one."
        )
    match = _SCHEME.fullmatch(text)
    if match and match[1].lower() in ("s3", "s3a", "s3n"):
        return _from_s3_uri(match[2], patience, endpoint_url, profile)

    from pyarrow import fs as arrow

    if not match or match[1].lower() == "file":
        path = unquote(match[2]) if match else os.path.expanduser(text)
        return from_filesystem(arrow.LocalFileSystem(), path, patience)
    try:
        filesystem, path = arrow.FileSystem.from_uri(f"{match[1].lower()}://{match[2]}")
    except (ValueError, OSError, ImportError):
        raise ConfigurationError(
            f"Cannot open {without_secrets(text)}: pyarrow has no filesystem for it. Use an s3:// URI or a path."
        ) from None
    return from_filesystem(filesystem, path, patience)


def _from_s3_uri(rest: str, patience: float, endpoint_url: str | None, profile: str | None) -> Backend:
    from .s3 import S3Backend, S3Connection
    from .s3_client import S3Settings

    path, _, query = rest.partition("?")
    # f"{storage_path}/{name}" puts the run's name behind the query.
    appended = re.fullmatch(r"((?:://|[^/])*)/(.*)", query, re.DOTALL)
    if appended and not re.search(r"&\w+=|^/", appended[2]) and "tls_ca_file_path" not in query:
        query, path = appended[1], join(path, appended[2])
    login = re.match(r"([^/:@]+):([^@]*)@", path)
    keys = {}
    if login:
        keys = {"aws_access_key_id": unquote(login[1]), "aws_secret_access_key": unquote(login[2])}
        path = path[login.end() :]
    bucket, *folders = [part for part in path.split("/") if part] or [""]
    if not bucket:
        raise ConfigurationError("The S3 URI names no bucket. Write it as s3://bucket/path.")

    options = dict(parse_qsl(query))
    scheme = options.pop("scheme", "https").lower()
    endpoint = (endpoint_url or "").strip() or options.get("endpoint_override")
    options.pop("endpoint_override", None)
    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    settings = S3Settings(endpoint=endpoint, region=options.pop("region", None), profile=profile, keys=keys)
    settings = replace(settings, verify=options.pop("tls_ca_file_path", None))
    if options.pop("force_virtual_addressing", "").lower() in ("true", "1"):
        settings = replace(settings, config={"s3": {"addressing_style": "virtual"}})
    if unknown := sorted(options.keys() - _IGNORED):
        raise ConfigurationError(
            f"The URI of s3://{bucket} has the unknown option {unknown[0]!r}. "
            "It may have endpoint_override, scheme and region."
        )
    return S3Backend(S3Connection(settings, patience), join(bucket, *folders))
