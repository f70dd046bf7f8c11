"""The overlays, against a real API server with KubeRay's own definitions."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version

import pytest
import yaml

from harness.cluster import ROOT, kill_tree
from harness.s3 import BUCKET, S3Server, free_port, wait_until
from tests.deploy.kuberay import RayCluster
from tests.deploy.rendering import environment, only, render
from tests.needs import need, need_programs

OVERLAYS = sorted((ROOT / "k8s/overlays").iterdir())


@pytest.fixture(params=OVERLAYS, ids=lambda folder: folder.name)
def objects(request):
    need_programs("kustomize")
    return render(request.param)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    need_programs("etcd", "kube-apiserver", "kubectl", "openssl")
    need(os.environ.get("KUBERAY_CRDS"), "KUBERAY_CRDS to name a folder with KubeRay's CRDs")
    folder = tmp_path_factory.mktemp("kubernetes")
    store, peer, port = (f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port())
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("test-token,admin,1,system:masters\n")
    etcd = ["etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}", f"--listen-peer-urls={peer}"]
    server = [
        "kube-apiserver", f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}",
        "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=.", "--token-auth-file=tokens",
        "--service-account-key-file=key", "--service-account-signing-key-file=key", "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]  # fmt: skip

    def run(*arguments, text=None):
        login = [f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify", "--token=test-token"]
        env = {**os.environ, "HOME": str(folder), "KUBECONFIG": os.devnull}
        return subprocess.run(["kubectl", *login, *arguments], input=text, env=env, capture_output=True, text=True)

    with ExitStack() as stack, open(folder / "log", "w") as log:
        for command in (etcd, server):
            stack.callback(kill_tree, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        wait_until(lambda: run("get", "--raw=/readyz").returncode == 0, "the API server")
        run("apply", "--server-side", "-f", os.environ["KUBERAY_CRDS"]).check_returncode()
        wait_until(lambda: run("get", "rayjobs").returncode == 0, "the definitions")
        yield run


def pods(objects):
    cluster = only(objects, "RayJob")["spec"]["rayClusterSpec"]
    return [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def test_an_overlay_applies_under_strict_validation_and_a_misspelt_field_does_not(kubectl, objects, request):
    namespace, text = request.node.callspec.id, yaml.safe_dump_all(objects)
    kubectl("create", "namespace", namespace).check_returncode()

    def apply(text, *options):
        return kubectl("apply", "-n", namespace, "--validate=strict", "-f", "-", *options, text=text)

    misspelt = apply(text.replace("terminationGracePeriodSeconds", "terminationGracePeriodSecond"), "--dry-run=server")
    assert "unknown field" in misspelt.stderr
    assert apply(text).stderr == ""
    assert "finetune" in kubectl("get", "-n", namespace, "rayjobs").stdout
    # The definition of a RayJob checks the shape of its pods, but not whether they could be created.
    for spec in pods(objects):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        assert apply(json.dumps(pod), "--dry-run=server").stderr == ""


def test_the_settings_keep_work(objects):
    assert only(objects, "RayJob")["spec"]["backoffLimit"] > 0
    assert "RAY_AUTH_TOKEN" in RayCluster(objects).variables(0)
    for pod in pods(objects):
        [container] = pod["containers"]
        env = environment(objects, container)
        assert pod["terminationGracePeriodSeconds"] > int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) > 30
        assert pod["securityContext"]["runAsNonRoot"]
        assert not {"command", "args"} & container.keys()
        assert {"name": "scratch", "emptyDir": {}} in pod["volumes"]
        assert env["RAY_CKPT_CACHE"].startswith("/scratch/")
        assert "ephemeral-storage" in container["resources"]["requests"]


def test_the_job_asks_for_the_workers_that_its_group_can_have(objects):
    cluster = only(objects, "RayJob")["spec"]["rayClusterSpec"]
    [group], asked = cluster["workerGroupSpecs"], only(objects, "ConfigMap", "finetune")["data"]
    least, _, most = asked["WORKERS"].partition("-")
    assert (int(least), int(most or least)) == (group["minReplicas"], group["maxReplicas"])
    assert cluster.get("enableInTreeAutoscaling", False) == bool(most)
    assert (ROOT / "examples" / asked["SCRIPT"]).is_file()


def test_a_second_job_gets_its_own_run_name(tmp_path):
    need_programs("kustomize")
    eks = ROOT / "k8s/overlays/eks"
    settings = {"resources": [os.path.relpath(eks, tmp_path)], "nameSuffix": "-two"}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(settings))
    names = [environment(each, pods(each)[0]["containers"][0])["RUN_NAME"] for each in (render(eks), render(tmp_path))]
    assert names == ["finetune", "finetune-two"]


def test_eks_has_a_role_on_every_pod_and_no_key():
    need_programs("kustomize")
    objects = render(ROOT / "k8s/overlays/eks")
    head, worker = pods(objects)
    account = only(objects, "ServiceAccount")["metadata"]

    assert "eks.amazonaws.com/role-arn" in account["annotations"]
    assert head["serviceAccountName"] == worker["serviceAccountName"] == account["name"]
    assert [pod["nodeSelector"]["eks.amazonaws.com/capacityType"] for pod in (head, worker)] == ["ON_DEMAND", "SPOT"]
    assert not re.search("Secret|AWS_ACCESS_KEY", yaml.safe_dump_all(objects))


def test_the_image_has_the_ray_that_the_job_names_and_the_tests_run(objects):
    [pinned] = re.findall(r'"ray\[[a-z,]+\]==([\d.]+)"', (ROOT / "k8s/Dockerfile").read_text())
    assert pinned == only(objects, "RayJob")["spec"]["rayClusterSpec"]["rayVersion"]
    assert pinned.split(".")[:2] == version("ray").split(".")[:2]


def test_the_image_has_a_compiler_and_the_examples_libraries_as_the_tests_run_them():
    dockerfile = (ROOT / "k8s/Dockerfile").read_text()
    pinned = dict(re.findall(r'"(\w+)[^"=]*==(\d+\.\d+)', dockerfile))
    examples = {path.stem: path.read_text() for path in (ROOT / "examples").glob("*.py")}
    imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", "\n".join(examples.values())))
    libraries = imported - {*sys.stdlib_module_names, *examples, "ray_ckpt_bridge"}

    assert {*libraries, "accelerate", "deepspeed"} <= pinned.keys()  # the Trainer imports those two
    assert pinned == {name: ".".join(version(name).split(".")[:2]) for name in pinned}
    assert re.search(r"apt-get install .* g\+\+ ", dockerfile)


def test_the_s3_server_that_the_rehearsal_runs_is_the_release_in_the_overlay():
    need_programs("kustomize", "weed")
    [server] = only(render(ROOT / "k8s/overlays/local"), "Deployment")["spec"]["template"]["spec"]["containers"]
    assert server["image"].partition(":")[2] in subprocess.check_output(["weed", "version"], text=True).split()


def test_the_lifecycle_rules_expire_open_uploads_and_old_versions_and_no_current_object(tmp_path):
    rules = json.loads((ROOT / "k8s/overlays/eks/lifecycle.json").read_text())
    with S3Server(tmp_path, "moto") as s3:  # MinIO has no such rule
        s3.client.put_bucket_lifecycle_configuration(Bucket=BUCKET, LifecycleConfiguration=rules)
        uploads, versions = s3.client.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    assert uploads["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 2}
    assert versions["NoncurrentVersionExpiration"] == {"NoncurrentDays": 7}
    assert (uploads.get("Expiration"), versions["Expiration"]) == (None, {"ExpiredObjectDeleteMarker": True})
