"""Read S3 settings out of a user's filesystem. The private parts of pyarrow and s3fs stay in this file."""

import os
from typing import Any
from urllib.parse import quote

from botocore import UNSIGNED
from pyarrow import fs as arrow

from .s3_client import S3Settings

# Options that tune the filesystem's own transfers, and say nothing of where objects go or how they are kept.
_ARROW_TUNING = {
    "allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open", "background_writes",
    "check_directory_existence_before_creation", "connect_timeout", "load_frequency", "request_timeout",
}  # fmt: skip
_S3FS_TUNING = {
    "asynchronous", "cache_regions", "default_block_size", "default_cache_type", "default_fill_cache",
    "fixed_upload_size", "listings_expiry_time", "max_concurrency", "max_paths", "skip_instance_cache",
    "use_listings_cache",
}  # fmt: skip
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_CONFIG = {
    "connect_timeout",
    "read_timeout",
    "proxies",
    "proxies_config",
    "s3",
    "signature_version",
    "client_cert",
}


def s3_settings(filesystem: arrow.FileSystem) -> S3Settings | None:
    """Settings under which boto3 does just what this filesystem would; None if there are none."""
    if filesystem.type_name == "s3":
        arguments = filesystem.__reduce__()[1]
        return _from_arrow(dict(arguments[0])) if arguments and isinstance(arguments[0], dict) else None
    s3fs = _plain_s3fs(filesystem)
    return None if s3fs is None else _from_s3fs(dict(s3fs.storage_options))


def without_retries(filesystem: arrow.FileSystem, socket_timeout: float) -> arrow.FileSystem:
    """An s3fs filesystem again, with every option, but leaving retries to us. Any other comes back unchanged.

    Its own retries take minutes to give up.
    """
    s3fs = _plain_s3fs(filesystem)
    if s3fs is None:
        return filesystem
    config = {
        "read_timeout": socket_timeout,
        **(s3fs.storage_options.get("config_kwargs") or {}),
        "retries": {"mode": "standard", "total_max_attempts": 1},
    }
    copy = type(s3fs)(**{**s3fs.storage_options, "config_kwargs": config, "skip_instance_cache": True})
    copy.retries = 1
    return arrow.PyFileSystem(arrow.FSSpecHandler(copy))


def _plain_s3fs(filesystem: arrow.FileSystem) -> Any:
    """The s3fs filesystem inside, if its keyword options say all there is to know of it."""
    handler: Any = getattr(filesystem, "handler", None)
    if type(handler) is arrow.FSSpecHandler:
        kind = type(handler.fs)
        if (kind.__module__, kind.__name__) == ("s3fs.core", "S3FileSystem") and not handler.fs.storage_args:
            return handler.fs
    return None


def _from_arrow(options: dict[str, Any]) -> S3Settings | None:
    def take(name: str) -> Any:
        return options.pop(name, None) or None

    scheme, endpoint = take("scheme") or "https", take("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    config: dict[str, Any] = {"proxies": {}}  # pyarrow ignores HTTP_PROXY, which botocore would obey
    if take("anonymous"):
        config["signature_version"] = UNSIGNED
    if take("force_virtual_addressing"):
        config["s3"] = {"addressing_style": "virtual"}
    proxy = take("proxy_options")
    if proxy and proxy.get("host"):
        login = ":".join(quote(proxy[part], safe="") for part in ("username", "password"))
        address = f"{login}@" * bool(proxy["username"]) + f"{proxy['host']}:{proxy['port']}"
        config["proxies"] = dict.fromkeys(("http", "https"), f"{proxy['scheme']}://{address}")
    role = {
        "RoleArn": take("role_arn"),
        "RoleSessionName": take("session_name"),
        "ExternalId": take("external_id"),
    }
    settings = S3Settings(
        endpoint=endpoint,
        region=take("region"),
        verify=take("tls_ca_file_path"),
        keys=_set(dict(zip(_KEYS, map(take, ("access_key", "secret_key", "session_token")), strict=True))),
        role=_set(role) if role["RoleArn"] else {},
        config=config,
    )
    return None if _set(options).keys() - _ARROW_TUNING else settings


def _from_s3fs(options: dict[str, Any]) -> S3Settings | None:
    client = dict(options.pop("client_kwargs", None) or {})
    config = dict(options.pop("config_kwargs", None) or {})
    for tuning in (
        "max_pool_connections",
        "retries",
        "request_checksum_calculation",
        "response_checksum_validation",
    ):
        config.pop(tuning, None)
    if config.keys() - _CONFIG:
        return None
    if options.pop("anon", False):
        config["signature_version"] = UNSIGNED
    extra = dict(options.pop("s3_additional_kwargs", None) or {})
    if "ChecksumAlgorithm" in extra:
        return None
    if options.pop("requester_pays", False):
        extra["RequestPayer"] = "requester"
    given = (options.pop(name, None) for name in ("key", "secret", "token"))
    keys = {name: client.pop(name, None) or value for name, value in zip(_KEYS, given, strict=True)}
    endpoint = options.pop("endpoint_url", None)
    endpoint = client.pop("endpoint_url", None) or endpoint
    if options.pop("use_ssl", True) is False and not (endpoint or os.environ.get("AWS_ENDPOINT_URL")):
        return None
    settings = S3Settings(
        endpoint=endpoint,
        region=client.pop("region_name", None),
        profile=options.pop("profile", None),
        verify=client.pop("verify", None),
        keys=_set(keys),
        config=config,
        extra=extra,
    )
    return None if client or _set(options).keys() - _S3FS_TUNING else settings


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
