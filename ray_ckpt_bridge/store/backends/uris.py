"""From a filesystem and a path in it back to a URI that `location.from_uri` opens again."""

import re
from typing import Any
from urllib.parse import quote

from pyarrow import fs as arrow


def is_s3(filesystem: arrow.FileSystem) -> bool:
    return bool(re.search(r"\bs3\b", filesystem.type_name))


def uri_of(filesystem: arrow.FileSystem, path: str) -> str:
    """With no credential. A path stays as it is on a local disk, and under a handler that we know nothing of."""
    if is_s3(filesystem):
        return f"s3://{path}"
    if filesystem.type_name == "gcs":
        return f"gs://{quote(path)}"
    if filesystem.type_name == "abfs":
        options = _arrow_options(filesystem)
        return _azure(options["account_name"], path, options.get("dfs_storage_authority"))
    if filesystem.type_name == "hdfs":
        return f"hdfs://{_authority(_arrow_options(filesystem))}/{quote(path.lstrip('/'))}"
    handler: Any = getattr(filesystem, "handler", None)
    return _of_fsspec(handler.fs, path) if isinstance(handler, arrow.FSSpecHandler) else path


def _of_fsspec(filesystem: Any, path: str) -> str:
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else list(filesystem.protocol)
    if "dir" in protocols:
        return uri_of(arrow.PyFileSystem(arrow.FSSpecHandler(filesystem.fs)), f"{filesystem.path}/{path.lstrip('/')}")
    if "file" in protocols or "abstract" in protocols:
        return path
    path = re.sub(r"^\w+:/+", "", path).lstrip("/")
    if "gs" in protocols:
        return f"gs://{quote(path)}"
    if "abfs" in protocols and (account := getattr(filesystem, "account_name", None)):
        return _azure(account, path)
    host = _authority(filesystem.storage_options)
    return f"{protocols[0]}://{host}{'/' * bool(host)}{path}"


def _azure(account: str, path: str, domain: str | None = None) -> str:
    container, slash, below = path.partition("/")
    domain = domain if domain and domain.startswith(".") else ".dfs.core.windows.net"
    return f"abfs://{container}@{account}{domain}{slash}{quote(below)}"


def _authority(options: dict[str, Any]) -> str:
    host = str(options.get("host") or "").rpartition("://")[2]
    return f"{host}:{options['port']}" if host and options.get("port") else host


def _arrow_options(filesystem: arrow.FileSystem) -> dict[str, Any]:
    options = filesystem.__reduce__()[1][0]
    return options if isinstance(options, dict) else {}  # older releases give a tuple of arguments
