"""What the KubeRay 1.7 operator derives from a RayJob: see its `common/pod.go` and `common/job.go`."""

import secrets

from tests.deploy.rendering import environment, only

HEALTH = "http://{}:52365/api/healthz"  # the probes of every pod


class RayCluster:
    """One try of a RayJob. Pod 0 is the head. Each try has a new token, if the job asks for one at all."""

    def __init__(self, objects):
        self.objects, self.job = objects, only(objects, "RayJob")
        spec = self.job["spec"]["rayClusterSpec"]
        workers = [group for group in spec["workerGroupSpecs"] for _ in range(group["replicas"])]
        self.groups = [spec["headGroupSpec"], *workers]
        self.name = f"{self.job['metadata']['name']}-abcde"
        self.service = f"{self.name}-head-svc.default.svc.cluster.local"
        self._token = {}
        if spec.get("authOptions", {}).get("mode") == "token":
            self._token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_urlsafe(32)}

    def spec(self, pod):
        return self.groups[pod]["template"]["spec"]

    def variables(self, pod):
        return {
            **environment(self.objects, self.spec(pod)["containers"][0]),
            **self._token,
            "RAY_ADDRESS": f"{self.service if pod else '127.0.0.1'}:6379",
            "RAY_PORT": "6379",
            "RAY_CLUSTER_NAME": self.name,
            "RAY_CLUSTER_NAMESPACE": "default",
            "RAY_CLOUD_INSTANCE_ID": f"{self.name}-{pod}",
            "RAY_NODE_TYPE_NAME": self.groups[pod].get("groupName", "headgroup"),
            "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
            "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE": "1",
        }

    def command(self, pod, *more):
        limit = self.spec(pod)["containers"][0]["resources"]["limits"]["memory"]
        parameters = {
            **({"address": f"{self.service}:6379"} if pod else {"dashboard-host": "0.0.0.0"}),
            "dashboard-agent-listen-port": 52365,
            "memory": int(limit.removesuffix("Gi")) << 30,
            "metrics-export-port": 8080,
            **self.groups[pod]["rayStartParams"],
        }
        flags = [*([] if pod else ["--head"]), "--block", *(f"--{name}={value}" for name, value in parameters.items())]
        if not pod and self.job["spec"]["rayClusterSpec"].get("enableInTreeAutoscaling"):
            flags.append("--no-monitor")  # the autoscaler is a container of its own
        return ["bash", "-c", "--", f"ulimit -n 65536; ray start {' '.join([*flags, *more])}"]

    def submitter(self, job_id):
        """Its command and its variables."""
        [container] = self.job["spec"]["submitterPodTemplate"]["spec"]["containers"]
        address = f"--address http://{self.service}:8265"
        submit = f"ray job submit {address} --no-wait --submission-id {job_id} -- {self.job['spec']['entrypoint']}"
        command = ["bash", "-ce", "--", f"{submit}; ray job logs {address} --follow {job_id}"]
        return command, {**environment(self.objects, container), **self._token}
