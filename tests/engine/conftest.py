import pytest

from tests.local_runs import LocalRun


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_CACHE", str(tmp_path / "cache"))
    return LocalRun(tmp_path)


@pytest.fixture
def other(tmp_path):
    return LocalRun(tmp_path / "other")
