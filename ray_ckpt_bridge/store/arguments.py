"""Checks for the boolean and folder arguments of the public API."""

import os
import re
from pathlib import Path
from typing import Any

from ..core.errors import ConfigurationError
from ..core.secrets import redaction


def switch(value: Any, name: str) -> bool:
    """A boolean option. Strings are refused, since "false" would count as true."""
    if value not in (True, False, None):
        raise ConfigurationError(f"{name}={value!r:.100} is not understood. Pass True or False.")
    return bool(value)


def local_folder(value: Any, name: str = "to=") -> Path:
    """An empty string, as from an unset variable, would mean the current folder, and a URI a folder named "s3:"."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text or re.match(r"\s*[A-Za-z][\w+.-]+:/", text):
        raise ConfigurationError(f"{name} must be the path of a local folder, such as ./model: not empty, and no URI.")
    redaction.parse(text, exists=True)  # a mistyped URI would put its secret in a folder's name
    return Path(os.path.expanduser(text)).absolute()
