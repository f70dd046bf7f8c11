"""A boto3 client set up for bulk transfer. botocore's private parts and version quirks stay in this file."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader

from . import jitter

CONNECTIONS = 24
_models = create_loader(os.environ.get("AWS_DATA_PATH"))  # shared, as reading them is most of a new client's cost


@dataclass(frozen=True)
class S3Settings:
    """What the user told Ray about S3. Whatever is unset comes from the usual AWS variables and files."""

    endpoint: str | None = field(default=None, repr=False)
    region: str | None = None
    profile: str | None = None
    verify: bool | str | None = None
    keys: dict[str, str] = field(default_factory=dict, repr=False)
    role: dict[str, Any] = field(default_factory=dict, repr=False)  # arguments of AssumeRole
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # arguments of botocore's Config
    extra: dict[str, Any] = field(default_factory=dict, repr=False)  # for each request that takes them


class RefreshFailed(Exception):
    """The source of the credentials gave none. Its own error is the cause, and says nothing about the store."""


def connect(settings: S3Settings, socket_timeout: float) -> Any:
    """A new client, with credentials looked up anew. `socket_timeout` is how long a socket may stay silent."""
    jitter.isolate_libraries()
    no_retries = Config(retries={"mode": "standard", "total_max_attempts": 1})
    core = botocore.session.Session(profile=settings.profile)
    core.register_component("data_loader", _models)
    timeouts = {"connect_timeout": min(socket_timeout, 10), "read_timeout": socket_timeout}
    for_credentials = Config(**timeouts, proxies=settings.config.get("proxies"))
    core.set_default_client_config(for_credentials.merge(no_retries))
    session = boto3.Session(botocore_session=core, region_name=settings.region, **settings.keys)
    if settings.role:
        if core.get_credentials() is None:
            raise NoCredentialsError
        extra = dict(settings.role)
        fetcher = AssumeRoleCredentialFetcher(
            core.create_client, core.get_credentials(), extra.pop("RoleArn"), extra_args=extra
        )
        core._credentials = DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")

    options = {
        **timeouts,
        **settings.config,
        "max_pool_connections": 2 * CONNECTIONS + 8,
        # The backend sends a checksum as a header. Signing a body is slower, and some stores save a trailer as data.
        "s3": {**(settings.config.get("s3") or {}), "payload_signing_enabled": False},
    }
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        options["request_checksum_calculation"] = options["response_checksum_validation"] = "when_required"
    client = session.client(
        "s3",
        endpoint_url=settings.endpoint,
        verify=settings.verify,
        config=Config(**options).merge(no_retries),
    )
    if credentials := core._credentials:  # botocore asks them for keys, and so refreshes them, within each request
        credentials.get_frozen_credentials = partial(_refreshed, credentials.get_frozen_credentials)
    return client


def _refreshed(keys: Callable[[], Any]) -> Any:
    try:
        return keys()
    except Exception as error:  # of STS, SSO, a token file, a process or a metadata service
        raise RefreshFailed from error
