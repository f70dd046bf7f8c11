"""moto's S3 server, made fit for large files: by itself it copies a whole object for each range that is read."""

import mmap

from moto.s3.models import FakeKey
from moto.s3.responses import S3Response
from moto.server import main


class _Mapped(bytes):
    """Stands in for an object's bytes until its range is cut out."""

    def __len__(self):
        return len(self.view)

    def __getitem__(self, span):
        return self.view[span]


class _RangedKey:
    def __init__(self, key):
        self._key = key

    def __getattr__(self, name):
        return getattr(self._key, name)

    @property
    def value(self):
        mapped = _Mapped()
        with self._key.lock:
            self._key._value_buffer.rollover()
            self._key._value_buffer.flush()
            mapped.view = mmap.mmap(self._key._value_buffer.fileno(), 0, access=mmap.ACCESS_READ)
        return mapped


def _get_key(self, *args, _original=S3Response._get_key, **kwargs):
    key, not_modified = _original(self, *args, **kwargs)
    is_large_range = (
        isinstance(key, FakeKey) and key.size > 1 << 20 and self.method == "GET" and "range" in self.headers
    )
    return _RangedKey(key) if is_large_range else key, not_modified


if __name__ == "__main__":
    S3Response._get_key = _get_key
    main()
