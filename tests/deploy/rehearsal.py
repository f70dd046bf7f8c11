"""Run the rendered `local` overlay as KubeRay and the kubelet would, through an eviction and a job retry."""

import json
import re
import signal
import time

from harness.cluster import ROOT, kill_tree
from harness.machines import Machines, store
from harness.s3 import KEY, SECRET, wait_until
from ray_ckpt_bridge import CheckpointStore
from tests.deploy.rendering import environment, only, render

OBJECTS = render(ROOT / "k8s/overlays/local")
JOB = only(OBJECTS, "RayJob")["spec"]
[WORKERS] = JOB["rayClusterSpec"]["workerGroupSpecs"]
GROUPS = [JOB["rayClusterSpec"]["headGroupSpec"], *[WORKERS] * WORKERS["replicas"]]
GRACE = WORKERS["template"]["spec"]["terminationGracePeriodSeconds"]


class Pods(Machines):
    """Each machine is a pod. Only what an image, a Service or a mount would provide is swapped."""

    def __init__(self):
        super().__init__()
        for name in [name for name in self.env if name.startswith(("AWS_ACCESS", "AWS_SECRET", "RAY_TRAIN_"))]:
            del self.env[name]
        del self.env["RAY_CHDIR_TO_TRIAL_DIR"]
        self.address = self.env["RAY_ADDRESS"] = f"{self.ip(0)}:6379"

    def pod_env(self, node):
        found = environment(OBJECTS, GROUPS[node]["template"]["spec"]["containers"][0])
        secrets = {"local-user": KEY, "local-password": SECRET}
        return {name: secrets.get(value, value.replace("=s3:9000", "=10.77.0.1:9000")) for name, value in found.items()}

    def start(self, *nodes):
        for node in nodes:
            role = [f"--address={self.address}"] if node else ["--head", "--include-dashboard=false"]
            parameters = [f"--{name}={value}" for name, value in GROUPS[node]["rayStartParams"].items()]
            parameters += [f"--node-ip-address={self.ip(node)}", "--object-store-memory=150000000"]
            start = " ".join(["ray start", *role, "--block", *parameters, *self._own_options(node)])
            self.disk(node).mkdir(exist_ok=True)
            command = self.on(node, ["bash", "-c", "--", f"ulimit -n 65536; {start}"])
            self._spawn(node, command, self.disk(node), **self.pod_env(node))
            self._wait_for(node, lambda node=node: "Ray runtime started" in self._log(node).read_text())

    def submit(self, name, **changes):
        [script] = [each["data"]["run.sh"] for each in OBJECTS if "run.sh" in each.get("data", {})]
        (self.folder / "run.sh").write_text(script.replace("/app/", f"{ROOT}/examples/"))
        entrypoint = JOB["entrypoint"].replace("/etc/finetune", str(self.folder))
        env = {name: value for name, value in {**self.pod_env(0), **changes}.items() if value is not None}
        self._spawn(name, self.on(0, ["sh", "-c", entrypoint]), self.disk(0), **env)

    def output(self, name):
        return self._log(name).read_text(errors="replace")

    def expect(self, name, pattern):
        def match():
            return re.search(pattern, self.output(name))

        wait_until(lambda: match() or self.processes[name].poll() is not None, pattern, 300)
        assert match(), self.output(name)[-6000:]
        return match()

    def evict(self, node, done):
        """SIGTERM to the main process only, then SIGKILL: at the end of the grace, or as soon as `done`."""
        self.processes[node].send_signal(signal.SIGTERM)
        wait_until(done, "a save within the grace period", GRACE)
        self.kill(node)

    def destroy(self):
        for name in [name for name in self.processes if name != "warm"]:
            kill_tree(self.processes.pop(name))
        self.wipe(0, *self.nodes)


def exported(s3, name):
    run = CheckpointStore(f"s3://checkpoints/runs/default-{name}", endpoint_url=s3.endpoint)
    return {entry.path: entry.blocks for entry in run.export().latest().contents.files}["model.safetensors"]


def main():
    s3 = store()
    [server] = only(OBJECTS, "Deployment")["spec"]["template"]["spec"]["containers"]
    bucket = re.search(r"mkdir -p /data/(\S+)", server["command"][-1])[1]
    (s3.folder / "data" / bucket).mkdir(parents=True)
    with s3, Pods() as pods:
        pods.submit("keyless", AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
        pods.expect("keyless", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        assert "RayTrainWorker" not in pods.output("keyless")

        pods.submit("undisturbed", RUN_NAME="undisturbed")
        pods.expect("undisturbed", "Finished: ")

        pods.submit("first")
        pods.expect("first", "Starting from step 0")
        noticed = r"(?s)being preempted.*?Saved step (\d+)"
        began = time.monotonic()
        pods.evict(2, lambda: re.search(noticed, pods.output("first")))
        took = time.monotonic() - began
        saved = int(pods.expect("first", noticed)[1])
        pods.heal()
        resumed = int(pods.expect("first", r"Resuming from step (\d+)")[1])
        assert resumed >= saved > 0
        later = int(pods.expect("first", r"(?s)Resuming from.*?Saved step (\d+)")[1])

        pods.destroy()
        pods.start(0, *pods.nodes)
        pods.submit("retry")
        assert int(pods.expect("retry", r"Resuming from step (\d+)")[1]) >= later
        pods.expect("retry", "Finished: ")
        assert "no step is taken" not in pods.output("retry")
        assert exported(s3, "finetune") == exported(s3, "undisturbed")
        print(json.dumps({"seconds from SIGTERM to commit": round(took, 1), "saved": saved, "resumed": resumed}))


if __name__ == "__main__":
    main()
