"""Keeping credentials out of messages.

No pattern can find the secret in a mistyped URI, so a location is shown only after `parse` has parsed it
unambiguously, and any other is refused without being quoted. `redacted` is for text that others wrote.
"""

import re
from dataclasses import dataclass, field

from ..errors import ConfigurationError

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_S3_LOGIN = re.compile(r"/*(?:([^/:@?]+:(?!//)[^@]*)@)?(.*)", re.DOTALL)
_OTHER_LOGIN = re.compile(r"(?:([^/?]*)@)?(.*)", re.DOTALL)
_BUCKET = re.compile(r"/*([\w.-]*|arn:aws[\w.:-]*)(/.*)?", re.ASCII | re.DOTALL)
_HOST = r"(\[[0-9A-Fa-f:.]+\]|[^/:@?#\s]*)(:\d*)?"
_ENDPOINT = re.compile(rf"(\w+://)?([^/?#@\s\"']*@)?{_HOST}(/[^@:?]*)?")
# A sure sign of a credential: an AWS key id, or an option that carries one.
_CREDENTIAL = re.compile(
    r"\b(AKIA|ASIA)[A-Z0-9]{16}|(?i:[?&;#][\w-]*(secret\w*|password|session_token|access_key\w*|signature)=)"
)
# A path that is a URI with a typo in or before its scheme.
_BROKEN_SCHEME = re.compile(
    r"(?is)://|\b(s3[an]?|gs|https?|abfss?):[/\\]|:/.*:.*@|^[^\w/.~]*s3[an]?(:|//|[/;,\\ ].*:)|^(?![.~])[^/]*//.*:"
)
_LOGIN_FIRST = re.compile(r"(?s)(?![./~])[^/]*:|/+[^/]*:.*@")
_IN_TEXT = re.compile(
    r"(?<=://)[^\s/]*@(?!\w+\.(?:dfs|blob)\.)"  # a login, but not Azure's container
    r"|(?<![^\s/:\"'])[^\s/:\"']+:(?!//|\d+/)\S*@"  # one with no scheme, or with a slash
    r"|(?<=\S)\?\S+=[^\s\"']*"
    r"|(?<=Invalid header value)(?s:.*)"
)


@dataclass(frozen=True)
class Location:
    """A typed location. A path has no scheme. Its `str` is safe to show."""

    scheme: str
    login: str = field(repr=False)
    rest: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.rest.partition('?')[0]}" if self.scheme else self.rest

    def whole(self, rest: str) -> str:
        """The URI with its login again, for a library to open."""
        return f"{self.scheme}://{self.login}{'@' * bool(self.login)}{rest}"


def parse(text: str, *, exists: bool = False) -> Location:
    """Take a URI or a path apart, or refuse it. `exists` says that there is such a local path."""
    uri = _URI.fullmatch(text)
    if not uri:
        _check_local(text, exists)
        return Location("", "", text)
    scheme = re.sub(r"^s3[an]$", "s3", uri[1].lower())
    if scheme == "file":
        _check_local(uri[2], exists)
        return Location(scheme, "", uri[2])
    login, rest = (_S3_LOGIN if scheme == "s3" else _OTHER_LOGIN).findall(uri[2])[0]
    path = rest.partition("?")[0]
    # An @ behind a login, or behind what may be its start, could be the one that ends it.
    outside, endpoint_logins = re.subn(r"endpoint_override=(\w+://)?[^/@&]*@", "", rest)
    is_doubtful = "@" in outside and (login or endpoint_logins or re.match(r"[^/]*[:A-Z]", rest))
    is_whole = _BUCKET.fullmatch(path) if scheme == "s3" else re.fullmatch(rf"(?s){_HOST}(/.*)?", path)
    if not is_whole or (is_doubtful and scheme not in ("abfs", "abfss")) or _CREDENTIAL.search(path) or "://" in path:
        raise _refusal(
            "has no valid bucket name after its scheme, or an unclear login",
            "Write it as s3://bucket/path or s3://KEY:SECRET@bucket/path, with any other @ as %40",
        )
    return Location(scheme, login, rest)


def check_path(path: str, *, exists: bool = False) -> None:
    """For a path within a filesystem. It may repeat the filesystem's scheme, but the login is the filesystem's."""
    bare = re.sub(r"^[A-Za-z][A-Za-z0-9+.-]+:/+", "", path)
    _check_local(bare, exists)
    if bare != path and "?" in bare:
        raise _refusal("has options, which are the filesystem's to set", "Beside a filesystem, give bucket/path alone")


def check_endpoint(url: str | None) -> None:
    if url and not _ENDPOINT.fullmatch(url.strip()):
        raise ConfigurationError(
            "The S3 endpoint is not a URL. It is not shown, as it may hold a secret. Write endpoint_override, "
            "endpoint_url or AWS_ENDPOINT_URL as http://host:port."
        )


def _check_local(path: str, exists: bool) -> None:
    if _BROKEN_SCHEME.search(path) or _CREDENTIAL.search(path) or (_LOGIN_FIRST.match(path) and not exists):
        raise _refusal(
            "is neither a URI nor a plain path",
            "An S3 location starts with s3:// and has no quotes. Pass it as a string: Path() drops a slash. Put ./ "
            "before a folder whose name has a colon. Beside a filesystem, give bucket/path alone",
        )


def _refusal(fault: str, remedy: str) -> ConfigurationError:
    return ConfigurationError(f"The location {fault}. It is not shown, as it may hold a secret. {remedy}.")


def _shown(typed: str) -> str:
    """Something typed that may be a location, as far as it is safe to show."""
    if re.fullmatch(r"[\w.-]+:\d{1,5}", typed):  # host:port
        return typed
    try:
        location = parse(typed.strip())
    except ConfigurationError:
        return "***"
    return str(location) if location.scheme and (":" in location.login or "?" in location.rest) else typed


def redacted(message: object, *typed: str) -> str:
    """A message without logins, queries and values of headers. `typed` is what it may quote, however mistyped."""
    text = str(message)
    for secret in sorted(typed, key=len, reverse=True):
        if secret and (safe := _shown(secret)) != secret:
            # Each library escapes spaces, quotes and the like in its own way.
            pieces = map(re.escape, re.findall(r"[!#-&(-\[\]-~]+", secret))
            if pattern := ".{1,40}?".join(pieces):
                text = re.sub(pattern, safe.replace("\\", r"\\"), text, flags=re.DOTALL)
    return _IN_TEXT.sub("", text)
