"""The rendered `local` overlay on machines, as the kubelet would run it.

A pod gets what the manifests and the operator give it. Only an image's files, a mount and a Service are stood in for.
"""

import os
import re
import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.cluster import ROOT, kill_tree
from harness.machines import Machines
from harness.s3 import wait_until
from tests.deploy.kuberay import HEALTH, RayCluster
from tests.deploy.rendering import environment, only

LOCAL = ROOT / "k8s/overlays/local"
BESIDE = "10.77.0.1"
IMAGE = ("PATH", "PYTHONPATH", "WARM_SOCKET", "GC_THRESHOLD")
MACHINE = ("DISKS", "RAY_worker_niceness")  # a pod has its own share of the processors
OFFLINE = ("HOME", "HF_HUB_OFFLINE")  # a file in HOME keeps Ray from asking for cloud metadata


def answers(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).status == 200
    except OSError:
        return False


def add_service(name, ip):
    with open(Path(os.environ["DISKS"], "hosts"), "a") as hosts:
        hosts.write(f"{ip} {name}\n")


@contextmanager
def s3_pod(objects):
    """Runs the Deployment behind its Service, and gives a URL with the Secret's keys in it to format with a path."""
    [container] = only(objects, "Deployment")["spec"]["template"]["spec"]["containers"]
    service, [mount] = only(objects, "Service"), container["volumeMounts"]
    [port], probe = service["spec"]["ports"], container["readinessProbe"]["httpGet"]
    volume = Path(os.environ["DISKS"], "s3")
    volume.mkdir()
    add_service(service["metadata"]["name"], BESIDE)
    command = [part.replace(mount["mountPath"], str(volume)) for part in container["command"]]
    keys = environment(objects, container)
    with open(volume.with_suffix(".log"), "w") as log:
        server = subprocess.Popen(command, cwd=volume, env={"PATH": os.environ["PATH"], **keys}, stderr=log, stdout=log)
    try:
        ready = f"http://{BESIDE}:{probe['port']}{probe['path']}"
        wait_until(lambda: server.poll() is not None or answers(ready), "the S3 server")
        assert server.poll() is None, Path(log.name).read_text()
        login = f"{keys['AWS_ACCESS_KEY_ID']}:{keys['AWS_SECRET_ACCESS_KEY']}"
        yield f"s3://{login}@{{}}?endpoint_override={BESIDE}:{port['port']}&scheme=http"
    finally:
        kill_tree(server)


class Pods(Machines):
    def __init__(self, objects):
        super().__init__()
        self.cluster = RayCluster(objects)
        self.env = {name: self.env[name] for name in (*IMAGE, *MACHINE, *OFFLINE)}
        add_service(self.cluster.service, self.ip(0))
        [self.mount] = [each for each in self.cluster.spec(0)["volumes"] if "configMap" in each]
        for name, text in only(objects, "ConfigMap", self.mount["configMap"]["name"])["data"].items():
            (self.folder / name).write_text(text.replace("/app/", f"{ROOT}/examples/"))

    def _mounted(self, command):
        mounts = {each["name"]: each["mountPath"] for each in self.cluster.spec(0)["containers"][0]["volumeMounts"]}
        return [part.replace(mounts[self.mount["name"]], str(self.folder)) for part in command]

    def _spawn(self, name, command, cwd, **env):
        # Ray would set the threads before a worker imports torch, but these workers are forked after that.
        env = {"OMP_NUM_THREADS": "1"} if name == "warm" else {"PYTHONUNBUFFERED": "", **env}
        super()._spawn(name, command, cwd, **env)

    def start(self, *nodes):
        # One thing at a time, as a raylet gives up on its agents when the machine is busy.
        if self.warm:
            self._wait_for("warm", Path(self.env["WARM_SOCKET"]).exists)
        for node in nodes:
            # In place of the pod's default route and its memory limit, from which Ray would take these.
            command = self.cluster.command(
                node, f"--node-ip-address={self.ip(node)}", "--object-store-memory=150000000"
            )
            self.disk(node).mkdir(exist_ok=True)
            self._spawn(node, self.on(node, command), self.disk(node), **self.cluster.variables(node))
            self._wait_for(node, lambda node=node: answers(HEALTH.format(self.ip(node))))

    def submit(self, name):
        """The submitter borrows a worker's network, and none of its variables."""
        command, env = self.cluster.submitter(name)
        self._spawn(name, self.on(1, self._mounted(command)), self.disk(1), **env)

    def execute(self, name, **changes):
        """The entry point as under `kubectl exec` on the head. A variable that is None is left out."""
        command = self._mounted(["sh", "-c", self.cluster.job["spec"]["entrypoint"]])
        env = {name: value for name, value in {**self.cluster.variables(0), **changes}.items() if value is not None}
        self._spawn(name, self.on(0, command), self.disk(0), **env)

    def output(self, name):
        """From the head's disk too, as the submitter prints a job's lines seconds late."""
        logs = [*self.disk(0).glob(f"tmp/ray/session_2*/logs/job-driver-{name}.log"), self._log(name)]
        return logs[0].read_text(errors="replace")

    def printed(self, name):
        assert self.processes[name].wait(300) == 0, self._log(name).read_text()
        return self._log(name).read_text()

    def expect(self, name, pattern):
        def match():
            return re.search(pattern, self.output(name))

        with suppress(TimeoutError):
            wait_until(lambda: match() or self.processes[name].poll() is not None, pattern, 300)
        assert match(), self.output(name)[-6000:]
        return match()

    def evict(self, node, done):
        """SIGTERM to the main process only, then SIGKILL: at the end of the grace, or as soon as `done`."""
        self.processes[node].send_signal(signal.SIGTERM)
        wait_until(done, "a save within the grace period", self.cluster.spec(node)["terminationGracePeriodSeconds"])
        self.kill(node)

    def retry(self):
        """Destroy the cluster, and build a new one."""
        for name in [name for name in self.processes if name != "warm"]:
            kill_tree(self.processes.pop(name))
        self.wipe(0, *self.nodes)
        self.cluster = RayCluster(self.cluster.objects)
        self.start(0, *self.nodes)
