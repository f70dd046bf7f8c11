"""Take credentials out of a pickle, without running any code that it names, and out of objects by pickling them."""

import io
import pickle
import pickletools
from functools import lru_cache
from types import FunctionType
from typing import Any

from .credentials import Attributes, Replacements, Text, found_in


def without_secrets(data: bytes, key: str | None = None) -> bytes | None:
    """The same pickle without its credentials, or without those below one `key` of its dict; None if it has none."""
    reader = _Reader(data)
    value = reader.load()
    found = found_in(value if key is None else dict.get(value, key) if isinstance(value, dict) else None)
    # Bytes that are spelled as text must stay text, and a module's name must stay.
    found = {text: (rest or "") if text in reader.encoded else rest for text, rest in found.items()}
    found = {text: rest for text, rest in found.items() if text not in reader.names}
    return _replaced(data, found) if found else None


def copy_without_secrets(value: Any) -> Any:
    """The value itself if it holds none. A copy shares its tensors and arrays."""
    writer = _Writer(file := io.BytesIO())
    writer.dump(value)
    if not (found := _found_in_pickle(file.getvalue())):
        return value
    return _Copier(_replaced(file.getvalue(), found), writer.shared).load()


def found_on(values: list[Any]) -> Replacements:
    """The credentials within any objects. Of one that cannot be pickled, only those within its plain containers."""
    found: Replacements = {}
    for value in values:
        try:
            _Writer(file := io.BytesIO()).dump(value)
            found |= _found_in_pickle(file.getvalue())
        except Exception:
            found |= found_in(value if isinstance(value, dict) else getattr(value, "__dict__", None))
    return found


@lru_cache(4)  # the same arguments come with every save
def _found_in_pickle(data: bytes) -> Replacements:
    return found_in(_Reader(data).load())


def _replaced(data: bytes, found: Replacements) -> bytes:
    operations = list(pickletools.genops(data))
    ends = [*(at for _, _, at in operations[1:]), len(data)]
    return b"".join(
        _opcode(found[text]) if ("UNICODE" in code.name or "BYTES" in code.name) and text in found else data[at:end]
        for (code, text, at), end in zip(operations, ends, strict=True)
        if code.name != "FRAME"  # optional, and its length would no longer hold
    )


def _opcode(text: Text | None) -> bytes:
    """The pickle instruction that pushes this value."""
    if text is None:
        return pickle.NONE
    data = text if isinstance(text, bytes) else text.encode("utf-8", "surrogatepass")
    return (pickle.BINBYTES if data is text else pickle.BINUNICODE) + len(data).to_bytes(4, "little") + data


class _Inert(dict[Any, Any]):
    """Stands in for any class or function that the pickle names, and keeps what it is given."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    fields: tuple[str, ...] = ()  # of a named tuple or a dataclass, whose values may come without their names

    def __new__(cls, *arguments: Any, **options: Any) -> "_Inert":
        self = super().__new__(cls)
        self.extend(Attributes({**options, **dict(zip(cls.fields, arguments, strict=False)), "": arguments}))
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        self[object()] = items

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, list) and self.fields:
            state = dict(zip(self.fields, state, strict=False))
        for part in state if isinstance(state, tuple) else [state]:  # a second holds the slots
            self.extend(Attributes(part) if isinstance(part, dict) else part)

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    append = add = extend


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.names: set[str] = set()
        self.encoded: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        self.names |= {module, name}
        if name == "getattr":  # how protocol 2 names a class within a class
            return lambda owner, attribute: _Inert
        return self._encode if (module, name) == ("_codecs", "encode") else _Inert

    def _encode(self, text: str, encoding: str) -> str:
        self.encoded.add(text)
        return text

    def persistent_load(self, identifier: Any) -> type:
        """A storage of torch's, or what `_Writer` shares."""
        fields = identifier[1] if isinstance(identifier, tuple) and len(identifier) == 2 else None
        return type("_Inert", (_Inert,), {"fields": fields}) if isinstance(fields, tuple) else _Inert


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.shared: list[Any] = []

    def persistent_id(self, each: Any) -> Any:
        if not (isinstance(each, type | FunctionType) or hasattr(type(each), "__array__")):
            return None
        self.shared.append(each)
        kind = each if isinstance(each, type) else object
        fields = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", None)
        return len(self.shared) - 1, tuple(fields) if isinstance(fields, tuple | dict) else None


class _Copier(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, identifier: Any) -> Any:
        return self._shared[identifier[0]]
