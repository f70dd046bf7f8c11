"""A boto3 client set up for bulk transfer. botocore's private parts and version quirks stay in this file."""

import os
from dataclasses import dataclass, field
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader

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


def connect(settings: S3Settings, patience: float) -> Any:
    """A new client, with credentials looked up anew. `patience` is how long a socket may stay silent."""
    # botocore's own retries draw their jitter from the global generator, which belongs to training.
    no_retries = Config(retries={"mode": "standard", "total_max_attempts": 1})
    core = botocore.session.Session(profile=settings.profile)
    core.register_component("data_loader", _models)
    timeouts = {"connect_timeout": min(patience, 10), "read_timeout": patience}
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
        "signature_version": "s3v4",
        **settings.config,
        "max_pool_connections": CONNECTIONS + 8,
        # Signing or checksumming a body reads it twice, and some stores save a checksum trailer as data.
        "s3": {**(settings.config.get("s3") or {}), "payload_signing_enabled": False},
    }
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        options["request_checksum_calculation"] = options["response_checksum_validation"] = "when_required"
    return session.client(
        "s3",
        endpoint_url=settings.endpoint,
        verify=settings.verify,
        config=Config(**options).merge(no_retries),
    )
