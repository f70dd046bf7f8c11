"""The released version, installed from this repository's history."""

import os
import subprocess
import sys

from harness.cluster import ROOT
from tests.needs import need, need_programs

COMMIT = "e3dcaa9b8c6970eaa30fa93bd8766fde535c107a"


def install_release(folder):
    """Only the package itself: put `folder` first on PYTHONPATH."""
    need_programs("git")
    has_commit = subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode == 0
    need(has_commit, "a clone with the whole history")
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    env = {"UV_SYSTEM_CERTS": "1", **os.environ}
    subprocess.run([*install, "--target", folder, f"git+{ROOT.as_uri()}@{COMMIT}"], env=env, check=True)
    return folder


def released_docs():
    """The text of its README and of every page."""
    command = ["git", "grep", "-h", "", COMMIT, "--", "README.md", "docs/*.md"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
