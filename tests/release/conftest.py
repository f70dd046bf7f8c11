import json
import os
import subprocess
import sys

import pytest

from harness.cluster import ROOT
from tests.release.installing import install_release


@pytest.fixture(scope="package")
def released(s3, tmp_path_factory):
    """What `recording.py` found."""
    site, folder = install_release(tmp_path_factory.mktemp("release")), tmp_path_factory.mktemp("record")
    command = [sys.executable, "-m", "tests.release.recording", s3.uri(s3.new_prefix()), folder]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}, check=True)
    record = json.loads((folder / "record.json").read_text())
    assert record["file"].startswith(str(site))
    return record
