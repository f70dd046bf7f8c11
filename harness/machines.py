"""Ray and S3 on the machines that the `namespaces` script makes. Only for a program that runs under that script."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness.cluster import ROOT, Cluster
from harness.s3 import AWS_ENV, S3Server


def run_among_machines(module, *arguments, **links):
    """From outside: run a module under the script. `links` may set RATE, FLOW and FABRIC."""
    command = [Path(__file__).with_name("namespaces"), sys.executable, "-m", module, *map(str, arguments)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    subprocess.run(command, cwd=ROOT, env={**env, **AWS_ENV, **links}, check=True)


def store(**options):
    return S3Server(Path(os.environ["DISKS"], "s3"), "minio", host="10.77.0.1", port=9000, **options)


class Machines(Cluster):
    def __init__(self, env=None, nodes=2):
        super().__init__(nodes, env={"GLOO_SOCKET_IFNAME": "eth0", **(env or {})})

    @staticmethod
    def ip(node):
        return f"10.77.0.1{node}"

    def disk(self, node):
        return Path(os.environ["DISKS"], str(node))

    def remove_outputs(self, *nodes):
        """`wipe` would take Ray's session folder too."""
        for node in nodes or self.nodes:
            shutil.rmtree(self.disk(node) / "out", ignore_errors=True)

    def on(self, node, command):
        return ["on-node", str(node), *command]

    def _own_options(self, node):
        return [] if node else ["--temp-dir=/scratch/ray"]
