"""A boto3 client set up for bulk transfer. botocore's private parts and version quirks stay in this file."""

import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import boto3
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader
from botocore.response import StreamingBody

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
    core.set_default_client_config(Config(**timeouts).merge(no_retries))  # for the requests that fetch credentials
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


class QuickReader:
    """Ranged reads that leave out botocore's request machinery, which costs more than the bytes of a block do.

    Anything but success gives None, and the caller then asks the usual way, which knows what each failure means.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._bases: dict[str, str] = {}
        self._works = True  # off after one fault, so that a store in trouble is not asked everything twice

    def open(self, bucket: str, key: str, span: str) -> Any:
        if not self._works:
            return None
        client = self._client
        try:
            if bucket not in self._bases:
                url = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "_"})
                self._bases[bucket] = url.partition("?")[0][:-1]
            request = AWSRequest("GET", self._bases[bucket] + quote(key), {"Range": span}, stream_output=True)
            credentials = client._request_signer._credentials.get_frozen_credentials()
            S3SigV4Auth(credentials, "s3", client.meta.region_name).add_auth(request)
            reply = client._endpoint.http_session.send(request.prepare())
            if reply.status_code == 206 and "Content-Range" in reply.headers and "Content-Length" in reply.headers:
                return StreamingBody(reply.raw, reply.headers["Content-Length"])
            reply.raw.close()
            self._works &= reply.status_code == 404
        except Exception:
            self._works = False
        return None
