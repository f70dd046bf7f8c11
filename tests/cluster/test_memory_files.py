"""Files in anonymous memory, which hold snapshots."""

import fcntl
import os

import pytest

from ray_ckpt_bridge.cluster.held import memory_files


def test_they_need_nothing_that_condas_python_lacks(tmp_path, monkeypatch):
    for module in (os, fcntl):
        for name in [name for name in vars(module) if name.startswith(("memfd_", "MFD_")) or "SEAL" in name]:
            monkeypatch.delattr(module, name)
    folder = memory_files.MemoryFolder(tmp_path / "snapshot")
    with open(path := folder.add("weights"), "wb", buffering=0) as file:
        file.write(b"before")
        assert memory_files.is_in_memory(file)
        assert not os.get_inheritable(int(path.readlink().name))
        folder.stop()
        with pytest.raises(PermissionError):
            file.write(b"after")
    assert path.read_bytes() == b"before"
    folder.close(is_held=False)
