"""Open the backend for a URI, a path or a filesystem."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from threading import Event
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from ...core.errors import ConfigurationError
from ...core.secrets import redaction
from .backend import Backend, join

MAX_URI = 4096
_OPTIONS = ["endpoint_override", "scheme", "region"]
# Arrow's URI options that say nothing of where the bucket is.
_IGNORED = {"allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open", "smart_defaults"}


def opener(filesystem: Any, path: str, *, probed: bool = False) -> Callable[[float, bool], Backend]:
    """Cached backends for one path, by socket timeout and `translate`. They share `S3Connection.worked`."""
    worked = Event()
    if probed:
        worked.set()
    return cache(
        lambda socket_timeout, translate: from_filesystem(
            filesystem, path, socket_timeout, translate=translate, worked=worked
        )
    )


def from_filesystem(
    filesystem: Any, path: str, socket_timeout: float, *, translate: bool = True, worked: Event | None = None
) -> Backend:
    """The backend for a `pyarrow.fs` or fsspec filesystem: our S3 client wherever it behaves the same."""
    from pyarrow import fs as arrow

    from . import jitter
    from .filesystem import FilesystemBackend
    from .fsspec_backend import FsspecBackend
    from .s3 import S3Backend, S3Connection
    from .translate import s3_settings, without_retries
    from .uris import is_s3

    jitter.isolate_libraries()
    redaction.check_path(path, exists=os.path.lexists(path))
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
        if not base:
            redaction.parse(f"s3://{path}")
    if translate and (settings := s3_settings(filesystem)):
        return S3Backend(S3Connection(settings, socket_timeout, worked), path)
    if type(getattr(filesystem, "handler", None)) is arrow.FSSpecHandler:
        return FsspecBackend(without_retries(filesystem, socket_timeout), path, base)
    return FilesystemBackend(filesystem, path, base)


def from_uri(
    uri: str | os.PathLike[str], socket_timeout: float, endpoint_url: str | None = None, profile: str | None = None
) -> Backend:
    text = os.fspath(uri).strip()
    if not text or len(text) > MAX_URI or "\0" in text:
        raise ConfigurationError(
            f"A location must be an s3:// URI or a path, of 1 to {MAX_URI} characters; got {len(text)}."
        )
    location = parse(text)
    if location.scheme == "s3":
        return _from_s3_uri(location, socket_timeout, endpoint_url, profile)

    from pyarrow import fs as arrow

    if location.scheme in ("", "file"):
        path = unquote(location.rest) if location.scheme else os.path.expanduser(text)
        return from_filesystem(arrow.LocalFileSystem(), os.path.abspath(path), socket_timeout)
    # Neither library's error is passed on, as both quote the whole URI.
    opened = None
    with suppress(ValueError, OSError, ImportError):
        opened = arrow.FileSystem.from_uri(location.whole(quote(location.rest, safe="/%?&=:@+")))
    if opened is None and location.scheme not in ("http", "https"):
        with suppress(Exception):  # an fsspec filesystem raises whatever its client library does
            opened = import_module("fsspec").core.url_to_fs(location.whole(location.rest))
    if opened is None:
        raise ConfigurationError(
            f"Cannot open this {location.scheme}:// URI: neither pyarrow nor fsspec has a filesystem for it. Use an "
            "s3:// URI or a path, or pass the filesystem."
        )
    return from_filesystem(opened[0], opened[1], socket_timeout)


def parse(text: str) -> redaction.Location:
    return redaction.parse(text, exists=os.path.lexists(text))


def _from_s3_uri(
    location: redaction.Location, socket_timeout: float, endpoint_url: str | None, profile: str | None
) -> Backend:
    from .s3 import S3Backend, S3Connection
    from .s3_client import S3Settings

    path, _, query = location.rest.partition("?")
    # f"{storage_path}/{name}" puts the run's name behind the query.
    appended = re.fullmatch(r"((?:://|[^/])*)/(.*)", query, re.DOTALL)
    if appended and not re.search(r"&\w+=|^/", appended[2]) and "tls_ca_file_path" not in query:
        query, path = appended[1], join(path, appended[2])
    key, _, secret = location.login.partition(":")
    keys = {"aws_access_key_id": unquote(key), "aws_secret_access_key": unquote(secret)} if key else {}
    bucket, *folders = [part for part in path.split("/") if part] or [""]
    if not bucket:
        raise ConfigurationError("The S3 URI names no bucket. Write it as s3://bucket/path.")

    options = dict(parse_qsl(query, keep_blank_values=True))
    scheme = (options.pop("scheme", "") or "https").lower()
    endpoint = (endpoint_url or "").strip() or options.get("endpoint_override") or None
    options.pop("endpoint_override", None)
    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    settings = S3Settings(endpoint=endpoint, region=options.pop("region", "") or None, profile=profile, keys=keys)
    settings = replace(settings, verify=options.pop("tls_ca_file_path", "") or None)
    if options.pop("force_virtual_addressing", "").lower() in ("true", "1"):
        settings = replace(settings, config={"s3": {"addressing_style": "virtual"}})
    if unknown := sorted(options.keys() - _IGNORED):
        meant = "".join(f", much like {name}" for name in get_close_matches(unknown[0], _OPTIONS, 1))
        raise ConfigurationError(  # the option may be a piece of a secret
            f"The URI of s3://{bucket} has an unknown option{meant}. It may have endpoint_override, scheme and region."
        )
    return S3Backend(S3Connection(settings, socket_timeout), join(bucket, *folders))
