"""Tell a credential from ordinary text."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

_SURE_NAME = re.compile(
    r"(.*_)?(passw(or)?d|passphrase|secret|credential|cookie|authorization|(api|access|secret|private|license)_?key"
    r"|(access|api|auth|bearer|bot|hf|hub|id|oauth|refresh|secret|session|slack|github|wandb)_?token)s?(_id)?"
)
# `task_key` and `last_token` are ordinary, so under these names the value must look generated.
_HINTS = ("token", "secret", "pass", "credential", "auth", "cookie", "key")
_POSSIBLE_NAME = re.compile("|".join(_HINTS))
_GENERATED = re.compile(r"(?=[a-zA-Z]*\d[a-zA-Z0-9]*[a-zA-Z]+\d|([a-z]*[A-Z]+[a-z]){5})[a-zA-Z0-9]{12}")
_SURE_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30}|(AKIA|ASIA)[A-Z0-9]{16}|sk-[\w-]{20}|gh[pousr]_\w{30}|xox[abp]-\d|eyJ[\w-]{8,}\.eyJ)"
    r"|^Bearer \S{8,}$|://[^\s/:@]+:[^\s@]+@|PRIVATE KEY-----"
)
_LONGEST = 4096  # characters that are looked at


@lru_cache(4096)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower().strip("_")


def possible_names(names: Collection[str]) -> list[str]:
    """Quick for many names of which none is."""
    joined = " ".join(names).lower()
    return (
        [name for name in names if _POSSIBLE_NAME.search(_words(name))] if any(map(joined.__contains__, _HINTS)) else []
    )


def is_one(name: str, value: Any, *, is_data: bool = False) -> bool:
    """In data, a generated value under a name such as `key` is an id."""
    if not (isinstance(value, str | bytes) and value):
        return False
    text = value[:_LONGEST] if isinstance(value, str) else value[:_LONGEST].decode("latin-1")
    if _SURE_NAME.fullmatch(_words(name)) or _SURE_VALUE.search(text):
        return True
    if _words(name) in ("token", "auth") and re.fullmatch(r"\S{8,}", text) and not text.isalpha():
        return True
    return bool(not is_data and _POSSIBLE_NAME.search(_words(name)) and _GENERATED.search(text))
