"""Nodes on loopback that need no root, with Ray on them or without. Each node has its own working directory.

A relative `output_dir` is therefore on a private disk, and an absolute one on a disk that all nodes share.
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from . import device
from .s3 import AWS_ENV, free_port, wait_until

ROOT = Path(__file__).parents[1]
WARM = Path(__file__).with_name("warm")
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
SLOTS = 2  # a node's share of the resource `slot`, by which jobs say how many workers go on one node


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Nodes:
    """The nodes 1 to `nodes`, and node 0 for the driver. No Ray runs on them: a job's driver forks its ranks itself.

    `warm` starts drivers and workers by forking them from a process that has imported the libraries.
    """

    has_ray = False

    def __init__(self, nodes=2, *, warm=True, env=None):
        self.nodes, self.warm = range(1, nodes + 1), warm
        self.folder = Path(tempfile.mkdtemp(prefix="ckpt"))  # short, as Ray's sockets go below it
        self.processes = {}
        # Ray asks cloud metadata services where it runs, whatever the opt-out says, unless this file exists.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_"))},
            **AWS_ENV,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "TORCH_EXTENSIONS_DIR": os.environ.get("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix) / "torch_extensions")),
            "HOME": str(self.folder),
            "PYTHONDONTWRITEBYTECODE": "",
            "HF_HUB_OFFLINE": "1",
            **device.ENV,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **self._ray_env(),
            **(env or {}),
        }
        if warm:
            path = os.pathsep.join(map(str, filter(None, [WARM, ROOT, os.environ.get("PYTHONPATH")])))
            self.env.update(PYTHONPATH=path, WARM_SOCKET=str(self.folder / "warm"))

    def _ray_env(self):
        return {"RAY_ENABLE_AUTO_CONNECT": "0"}  # or a stray call would start a cluster

    def disk(self, node):
        return self.folder / f"node{node}"

    def __enter__(self):
        try:
            if self.warm:
                self._spawn("warm", [sys.executable, WARM / "server.py", self.env["WARM_SOCKET"]], self.folder)
            self.start(0)
            self.start(*self.nodes)
            if self.warm:
                self._wait_for("warm", lambda: (self.folder / "warm").exists())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for process in self.processes.values():
            kill_tree(process)
        shutil.rmtree(self.folder, ignore_errors=True)

    def on(self, node, command):
        """The command line that runs `command` on a node."""
        return command

    def start(self, *nodes):
        for node in nodes:
            self.disk(node).mkdir(exist_ok=True)

    def wipe(self, *nodes):
        for node in nodes or self.nodes:
            for path in self.disk(node).iterdir():
                shutil.rmtree(path, ignore_errors=True)

    def heal(self):
        """Replace the nodes that were killed, which only a `Cluster`'s can be."""

    def renew(self):
        """As if no job had run here."""
        self.wipe()

    def _log(self, name):
        return self.folder / f"{name}.log"

    def _spawn(self, name, command, cwd, **env):
        with open(self._log(name), "w") as log:
            env = {**self.env, "PYTHONUNBUFFERED": "1", **env}
            self.processes[name] = subprocess.Popen(
                command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _wait_for(self, name, condition):
        wait_until(lambda: condition() or self.processes[name].poll() is not None, f"{name} to start", 240)
        if not condition():
            raise RuntimeError(f"{name} did not start:\n{self._log(name).read_text()}")


class Cluster(Nodes):
    """With Ray on each node, at an address of its own. Node 0 is the head, which runs no training."""

    has_ray = True

    def __init__(self, nodes=2, *, warm=True, gpus=0, env=None):
        self.gpus, self.metrics_ports = gpus, {}
        self.address = f"{self.ip(0)}:{free_port()}"
        super().__init__(nodes, warm=warm, env=env)

    def _ray_env(self):
        return {
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_CHDIR_TO_TRIAL_DIR": "0",
            "RAY_DEDUP_LOGS": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
            "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.3",
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_enable_timeline": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
            # A worker's first report calls getenv from a thread of gRPC. That can crash it (ray#62028) if a Trainer
            # is being built just then, as Accelerate empties and refills the environment.
            "RAY_metrics_report_interval_ms": "86400000",
            "REPORTER_UPDATE_INTERVAL_MS": "60000",
        }

    @staticmethod
    def ip(node):
        return f"127.0.0.1{node}"

    def _own_options(self, node):
        if node == 0:
            return [f"--temp-dir={self.folder}/ray"]
        return [] if version("ray").startswith("2.9.") else ["--include-log-monitor=false"]  # the head reads all logs

    def start(self, *nodes):
        for node in nodes:
            head = ["--head", f"--port={self.address.rpartition(':')[2]}", "--include-dashboard=false", "--num-cpus=1"]
            joining = [f"--address={self.address}", "--num-cpus=4", f'--resources={{"slot": {SLOTS}}}']
            self.metrics_ports[node] = free_port()
            command = [*RAY, "start", "--block", *(joining if node else head), *self._own_options(node)]
            command += [f"--node-ip-address={self.ip(node)}", "--object-store-memory=150000000"]
            command += [f"--num-gpus={self.gpus if node else 0}"]
            command += [f"--metrics-export-port={self.metrics_ports[node]}", "--dashboard-agent-listen-port=0"]
            command += ["--min-worker-port=0", "--max-worker-port=0", "--disable-usage-stats"]
            self.disk(node).mkdir(exist_ok=True)
            self._spawn(node, self.on(node, command), self.disk(node), RAY_CKPT_CACHE=str(self.disk(node) / "cache"))
            # One at a time: nodes of one machine that start together pick the same names for their sockets.
            self._wait_for(node, lambda node=node: "Ray runtime started" in self._log(node).read_text())

    def kill(self, node):
        """As when a spot machine goes: every process at once, and the disk with them."""
        kill_tree(self.processes.pop(node))
        self.wipe(node)

    def renew(self):
        self.heal()
        self.wipe()
        self._forget_old_logs()

    def _forget_old_logs(self):
        """Ray looks through all of them ten times a second, which slows a cluster that has run hundreds of jobs."""
        for path in (self.folder / "ray/session_latest/logs").glob("*"):
            pid = re.fullmatch(r"(?:worker|python-core)-.*[-_](\d+)\.(?:out|err|log)", path.name)
            if pid and not psutil.pid_exists(int(pid[1])):
                path.unlink(missing_ok=True)

    def drain(self, node_id, seconds):
        """Give notice of a preemption. The node goes on running until it is killed."""
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        command = [*RAY, "drain-node", f"--address={self.address}", f"--node-id={node_id}", *reason]
        subprocess.run([*command, f"--deadline-remaining-seconds={seconds}"], env=self.env, check=True)

    def heal(self):
        self.start(*(node for node in self.nodes if node not in self.processes))
