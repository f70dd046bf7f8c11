"""Take credentials out of a file that `torch.save` wrote, without running any code that it names."""

import io
import pickle
import pickletools
import re
import zipfile
from typing import Any

# Not every name with "token" in it: `eos_token` and the like are part of the model.
_NAME = re.compile(
    r"(.*(hub|hf|auth|access|api|session|bearer)_)?token|.*(secret|password|passwd|credential|(api|access)_?key).*",
    re.IGNORECASE,
)
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")


def without_secrets(saved: bytes) -> bytes | None:
    """The same file with `None` for each credential; None if it has none."""
    if not zipfile.is_zipfile(io.BytesIO(saved)):
        return None
    clean, changed = io.BytesIO(), False
    with zipfile.ZipFile(io.BytesIO(saved)) as source, zipfile.ZipFile(clean, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("/data.pkl"):
                data, before = _blanked(data), data
                changed |= data != before
            target.writestr(name, data)
    return clean.getvalue() if changed else None


def _blanked(data: bytes) -> bytes:
    secrets = set(_named_secrets(_Reader(io.BytesIO(data)).load(), set()))
    operations = list(pickletools.genops(data))
    ends = [*(at for _, _, at in operations[1:]), len(data)]
    return b"".join(
        pickle.NONE
        if "UNICODE" in code.name and (text in secrets or _HUB_TOKEN.fullmatch(str(text).strip()))
        else data[at:end]
        for (code, text, at), end in zip(operations, ends, strict=True)
        if code.name != "FRAME"  # optional, and its length would no longer hold
    )


def _named_secrets(value: Any, seen: set[int]) -> list[str]:
    if id(value) in seen or not isinstance(value, dict | list | tuple):
        return []
    seen.add(id(value))
    pairs = list(value.items()) if isinstance(value, dict) else list(enumerate(value))
    found = [item for key, item in pairs if isinstance(item, str) and len(item) >= 6 and _NAME.fullmatch(str(key))]
    return found + [secret for _, item in pairs for secret in _named_secrets(item, seen)]


class _Inert(dict[Any, Any]):
    """Stands in for any class or function that the pickle names, and keeps what it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **options: Any) -> "_Inert":
        self = super().__new__(cls)
        self.extend([arguments, options])
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        self[len(self)] = items

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    __setstate__ = append = extend


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, identifier: Any) -> None:
        return None
