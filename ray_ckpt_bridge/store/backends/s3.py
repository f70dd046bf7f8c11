"""The S3 backend."""

import base64
import hashlib
import http.client
import json
import os
import pickle
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any

import urllib3
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from botocore.utils import get_environ_proxies
from zlib_ng import zlib_ng

from ...core.errors import StorageCode, StorageError
from ...core.secrets.redaction import check_endpoint, redacted
from .backend import CHUNK, Body, Missing, OpenUpload, Stat, Transient, join
from .s3_client import CONNECTIONS, RefreshFailed, S3Settings, connect

_TRANSIENT = {
    "RequestTimeout",
    "IncompleteBody",
    "OperationAborted",
    "Throttling",
    "ThrottlingException",
    "IDPCommunicationError",
    "InvalidIdentityToken",  # also what STS says when it could not fetch the identity provider's keys
}
_MISMATCH = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_EXPIRED = {
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
}
_NETWORK = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    ConnectionError,
    TimeoutError,
)
# A source of credentials that is absent, empty or half written. The last two are a token file's and a process's.
_NO_CREDENTIALS = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.TokenRetrievalError,
    boto.ProfileNotFound,
    boto.ConfigParseError,
    FileNotFoundError,
    json.JSONDecodeError,
)
_CREDENTIALS = (
    "Check the credentials on every node: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the "
    "node's or pod's role."
)
_REFUSALS: dict[str, tuple[str, StorageCode]] = {
    "NoSuchBucket": ("Create the bucket, or correct its name or the endpoint.", "no-bucket"),
    "AccessDenied": (
        "Allow these credentials to list, read, write and delete there (docs/storage.md has the policy).",
        "access-denied",
    ),
    "RequestTimeTooSkewed": ("Set this machine's clock.", "other"),
    **dict.fromkeys(_EXPIRED, (_CREDENTIALS, "credentials")),
}


class S3Connection:
    """One client for all folders and threads, built on first use.

    `worked` is set once the store has accepted these settings. From then on, missing credentials are a
    transient fault and not a mistake in the settings. Connections with the same settings share the event.
    """

    def __init__(self, settings: S3Settings, socket_timeout: float, worked: threading.Event | None = None) -> None:
        check_endpoint(settings.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"))
        self.settings = settings
        self.socket_timeout = socket_timeout
        self.worked = worked or threading.Event()
        self.needs_md5 = False
        self._lock = threading.Lock()
        self._client: Any = None
        self._id = uuid.uuid4()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (pickle.dumps((self.settings, self.socket_timeout, self._id)),)

    def client(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = connect(self.settings, self.socket_timeout)
            return self._client

    @property
    def can_renew(self) -> bool:
        """Whether rejected credentials may be replaced by new ones. Keys that were passed explicitly never are."""
        return self.worked.is_set() and (not self.settings.keys or bool(self.settings.role))

    def forget_credentials(self) -> None:
        with self._lock:
            self._client = None

    def proxy_remedy(self) -> str:
        """The remedy for a network fault, if requests go through a proxy from an environment variable."""
        client = self._client
        if client is None or "proxies" in self.settings.config:
            return ""
        endpoint = client.meta.endpoint_url
        if (scheme := endpoint.partition(":")[0]) not in get_environ_proxies(endpoint):
            return ""
        return f"Check the proxy in {scheme.upper()}_PROXY and the store, or add the store's host to NO_PROXY."


@lru_cache(maxsize=32)
def _reopened(packed: bytes) -> S3Connection:
    """In the agent: one connection for each of a worker's, which has already used these settings."""
    connection = S3Connection(*pickle.loads(packed)[:2])
    connection.worked.set()
    return connection


class S3Backend:
    connections = CONNECTIONS

    def __init__(self, connection: S3Connection, root: str) -> None:
        self.connection = connection
        self.root = root.strip("/")
        self.bucket, _, self._prefix = self.root.partition("/")

    @property
    def parts(self) -> "S3Backend":
        return self

    def uri(self, key: str = "") -> str:
        return f"s3://{join(self.root, key)}"

    def at(self, path: str) -> "S3Backend":
        return S3Backend(self.connection, path)

    def children(self, folder: str) -> list[str]:
        prefix = self._folder(folder)
        found: set[str] = set()
        for page in self._pages(folder, Delimiter="/"):
            found.update(entry["Prefix"][len(prefix) : -1] for entry in page.get("CommonPrefixes", ()))
            found.update(entry["Key"][len(prefix) :] for entry in page.get("Contents", ()))
        return sorted(found - {""})

    def walk(self, folder: str) -> dict[str, Stat]:
        prefix = self._folder(folder)
        return {
            entry["Key"][len(prefix) :]: Stat(entry["Size"], entry["LastModified"])
            for page in self._pages(folder)
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # a folder marker
        }

    @contextmanager
    def get(self, key: str, start: int = 0, length: int | None = None) -> Iterator[Iterator[bytes]]:
        span = {} if length is None and not start else {"Range": _range(start, length)}
        try:
            reply = self._call("get_object", key, **span)
        except _PastTheEnd:
            yield iter(())
            return
        except StorageError as error:
            if error.code == "access-denied" and self._is_absent(key):
                raise Missing(self.uri(key)) from None
            raise
        with closing(reply["Body"]) as body:
            too_long = length is not None and reply.get("ContentLength", 0) > length
            if (start or too_long) and "ContentRange" not in reply:
                problem = f"{self.uri(key)}: the endpoint ignores Range."
                raise StorageError(problem, "Use a store that honours it.", "unsupported")
            yield self._chunks(key, body)

    def _is_absent(self, key: str) -> bool:
        """S3 may answer 403 for a missing key when a role can list only its own prefix. So list the key."""
        path = join(self._prefix, key)
        with suppress(StorageError), self._faults("list", key):
            request = self.connection.client().list_objects_v2
            page = _require_field(request(Bucket=self.bucket, Prefix=path, MaxKeys=1, **self._extra("list_objects_v2")))
            return all(entry["Key"] != path for entry in page.get("Contents", ()))
        return False

    def _chunks(self, key: str, body: Any) -> Iterator[bytes]:
        with self._faults("read", key):
            while chunk := body.read(CHUNK):
                yield chunk

    def put(self, key: str, body: Body | bytes) -> None:
        self._send("put_object", key, body if len(body) else b"")

    def _send(self, operation: str, key: str, body: Body | bytes, **arguments: Any) -> Any:
        """Upload with a checksum that the store verifies.

        CRC32 is several times as fast as MD5, and the only one of the two that S3 Express takes. A store that checks
        it repeats it in its reply. One that ignores or refuses it gets MD5 from then on.
        """
        arguments |= {"Body": body, "ContentLength": len(body)}
        if not self.connection.needs_md5:
            checksum = _crc32(body)
            try:
                reply = self._call(operation, key, ChecksumAlgorithm="CRC32", ChecksumCRC32=checksum, **arguments)
                if reply.get("ChecksumCRC32") == checksum:
                    return reply
            except StorageError as error:
                if error.code != "other":
                    raise
        reply = self._call(operation, key, ContentMD5=_md5(body), **arguments)
        self.connection.needs_md5 = True
        return reply

    def delete(self, key: str) -> None:
        with suppress(Missing):
            self._call("delete_object", key)

    def delete_folder(self, folder: str) -> None:
        # One request a key: the batch call demands a checksum that several stores reject.
        prefix = self._folder(folder)
        keys = [
            f"{folder}/{entry['Key'][len(prefix) :]}"
            for page in self._pages(folder)
            for entry in page.get("Contents", ())
        ]
        with ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="ray-ckpt-delete") as pool:
            list(pool.map(self.delete, [key for key in keys if not key.endswith("/")]))
        for marker in sorted((key for key in keys if key.endswith("/")), reverse=True):
            self.delete(marker)

    def begin(self, key: str) -> OpenUpload:
        return OpenUpload(key, _require_field(self._call("create_multipart_upload", key), "UploadId")["UploadId"])

    def put_part(self, upload: OpenUpload, number: int, body: Body | bytes) -> str:
        reply = self._send("upload_part", upload.key, body, UploadId=upload.upload_id, PartNumber=number)
        return str(_require_field(reply, "ETag")["ETag"])

    def copy_part(self, upload: OpenUpload, number: int, source: str, start: int, length: int) -> str:
        bucket, _, key = source.partition("/")
        extra = self.connection.settings.extra
        keys = {f"CopySource{name}": value for name, value in extra.items() if name.startswith("SSECustomer")}
        try:
            reply = self._call(
                "upload_part_copy",
                upload.key,
                UploadId=upload.upload_id,
                PartNumber=number,
                CopySource={"Bucket": bucket, "Key": key},
                CopySourceRange=_range(start, length),
                **keys,
            )
        except _PastTheEnd:
            raise Missing(f"s3://{source}") from None
        return str(_require_field(reply.get("CopyPartResult", {}), "ETag")["ETag"])

    def complete(self, upload: OpenUpload, tags: list[str], size: int) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        try:
            reply = self._call(
                "complete_multipart_upload",
                upload.key,
                UploadId=upload.upload_id,
                MultipartUpload={"Parts": parts},
            )
            _require_field(reply, "ETag")
        except Missing:
            # An earlier try may have succeeded and lost its reply. Keys are never reused, so the size shows that.
            folder, _, name = upload.key.rpartition("/")
            stored = self.walk(folder).get(name)
            if stored is None or stored.size != size:
                raise

    def abort(self, upload: OpenUpload) -> None:
        with suppress(Missing):
            self._call("abort_multipart_upload", upload.key, UploadId=upload.upload_id)

    def open_uploads(self, prefix: str) -> list[OpenUpload]:
        root = self._folder("")
        asked = root + prefix
        if self.bucket.endswith("--x-s3"):  # a directory bucket lists only whole folders
            asked = asked[: asked.rfind("/") + 1]
        with self._faults("list the open uploads of", prefix):
            paginator = self.connection.client().get_paginator("list_multipart_uploads")
            pages = paginator.paginate(Bucket=self.bucket, Prefix=asked, **self._extra("list_multipart_uploads"))
            return [
                OpenUpload(entry["Key"][len(root) :], entry["UploadId"])
                for page in pages
                for entry in _require_field(page).get("Uploads", ())
                if entry["Key"].startswith(root + prefix)
            ]

    def _folder(self, folder: str) -> str:
        path = join(self._prefix, folder)
        return f"{path}/" if path else ""

    def _pages(self, folder: str, **arguments: Any) -> list[dict[str, Any]]:
        with self._faults("list", folder):
            paginator = self.connection.client().get_paginator("list_objects_v2")
            arguments |= self._extra("list_objects_v2")
            return list(
                map(_require_field, paginator.paginate(Bucket=self.bucket, Prefix=self._folder(folder), **arguments))
            )

    def _call(self, operation: str, key: str, **arguments: Any) -> Any:
        with self._faults(operation.replace("_", " "), key):
            request = getattr(self.connection.client(), operation)
            return request(Bucket=self.bucket, Key=join(self._prefix, key), **self._extra(operation) | arguments)

    def _extra(self, operation: str) -> dict[str, Any]:
        """The user's request arguments, such as encryption, that this operation takes."""
        extra = self.connection.settings.extra
        if not extra:
            return {}
        meta = self.connection.client().meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[operation]).input_shape.members
        return {name: value for name, value in extra.items() if name in accepted}

    @contextmanager
    def _faults(self, action: str, key: str) -> Iterator[None]:
        """Sort what botocore raises into `Missing`, `Transient` and `StorageError`."""
        failed, connection = f"Could not {action} {self.uri(key)}", self.connection
        try:
            yield
        except RefreshFailed as error:
            raise self._refresh_fault(failed, error.__cause__) from None
        except boto.ClientError as error:
            status, code = _status_and_code(error)
            if code in ("NoSuchKey", "NoSuchUpload"):
                raise Missing(self.uri(key)) from None
            if code == "InvalidRange":
                raise _PastTheEnd from None
            message = error.response.get("Error", {}).get("Message")
            if code in _MISMATCH:
                remedy = "Check this machine's memory, its network, and any proxy in front of the store."
                raise Transient(f"the bytes were damaged on the way ({code})", remedy) from None
            if code in _EXPIRED and connection.can_renew:
                raise self._credentials_gap(
                    f"the credentials have expired and no new ones are there yet ({code})"
                ) from None
            if _is_transient(status, code):
                raise Transient(f"HTTP {status} {code}", connection.proxy_remedy()) from None
            if code in ("", str(status)) and (status == 404 or connection.worked.is_set()):
                fault = f"HTTP {status}, cut short or not from an S3 endpoint"
                raise Transient(fault, connection.proxy_remedy()) from None
            remedy = connection.proxy_remedy() or "Check the endpoint, the region, and the bucket's policy."
            raise StorageError(f"{failed}: {code} ({message}).", *_REFUSALS.get(code, (remedy, "other"))) from None
        except _NETWORK as error:
            if "Invalid header value" in str(error):
                problem = f"{failed}: a credential holds a line break or another stray character."
                raise StorageError(problem, _CREDENTIALS, "credentials") from None
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "Point AWS_CA_BUNDLE at the endpoint's CA."
                raise StorageError(f"{failed}: {redacted(error)}.", remedy) from None
            raise Transient(redacted(error).replace('"', "").partition("\n")[0], connection.proxy_remedy()) from None
        except _NO_CREDENTIALS as error:
            if connection.worked.is_set():
                raise self._credentials_gap("the credentials could not be refreshed") from None
            connection.forget_credentials()
            raise StorageError(f"{failed}: {error}.", _CREDENTIALS, "credentials") from None
        except boto.ParamValidationError as error:
            reason = "the bucket's name is not valid" if "bucket name" in str(error) else "an argument is not valid"
            raise StorageError(f"{failed}: {reason}.", "Correct the URI or s3_additional_kwargs.") from None
        except (boto.BotoCoreError, ValueError) as error:
            raise StorageError(f"{failed}: {redacted(error)}.", "Check the AWS profile, region and endpoint.") from None
        connection.worked.set()

    def _refresh_fault(self, failed: str, cause: BaseException | None) -> Exception:
        """Once credentials have worked, any failure to refresh them is waited out."""
        why = type(cause).__name__  # its text may quote a credential
        transient = isinstance(cause, _NETWORK)
        if isinstance(cause, boto.ClientError):
            status, code = _status_and_code(cause)
            why, transient = f"{cause.operation_name} answered HTTP {status} {code}", _is_transient(status, code)
        if transient:
            return Transient(f"the credentials could not be refreshed ({why})", _CREDENTIALS)
        if isinstance(cause, RuntimeError) and "still expired" in str(cause):  # botocore has no type for it
            return self._credentials_gap("the credentials have expired and no new ones are there yet")
        gap = self._credentials_gap(f"the credentials could not be refreshed ({why})")
        if self.connection.worked.is_set():
            return gap
        return StorageError(f"{failed}: the source of the credentials failed ({why}).", _CREDENTIALS, "credentials")

    def _credentials_gap(self, fault: str) -> Transient:
        """botocore looks for credentials once for each client, so the next try needs a new one."""
        self.connection.forget_credentials()
        return Transient(fault, _CREDENTIALS)


class _PastTheEnd(Exception):
    """A range starts beyond the object's last byte."""


def _status_and_code(error: boto.ClientError) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0
    return status, error.response.get("Error", {}).get("Code") or ""


def _is_transient(status: int, code: str) -> bool:
    return (status >= 500 and status not in (501, 507)) or status in (408, 429) or code in _TRANSIENT


def _require_field(reply: dict[str, Any], field: str = "IsTruncated") -> dict[str, Any]:
    """botocore reads a reply whose body was cut off, or any web page, as a success with nothing in it."""
    if field not in reply:
        raise Transient("the reply was cut short, or did not come from an S3 endpoint")
    return reply


def _crc32(body: Body | bytes) -> str:
    value = 0
    for chunk in _read_ahead(body):
        value = zlib_ng.crc32(chunk, value)  # seven times as fast as zlib's
    return base64.b64encode(value.to_bytes(4, "big")).decode()


def _md5(body: Body | bytes) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in _read_ahead(body):
        digest.update(chunk)
    return base64.b64encode(digest.digest()).decode()


def _read_ahead(body: Body | bytes) -> Iterator[bytes]:
    """All of a body, which is then left at its start."""
    if isinstance(body, bytes):
        yield body
    else:
        body.seek(0)
        yield from iter(body.read, b"")
        body.seek(0)


def _range(start: int, length: int | None) -> str:
    return f"bytes={start}-{'' if length is None else start + length - 1}"
