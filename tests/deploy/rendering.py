"""Overlays as the cluster would get them."""

import base64
import subprocess

import yaml


def render(folder):
    return list(
        yaml.safe_load_all(subprocess.run(["kustomize", "build", folder], capture_output=True, check=True).stdout)
    )


def only(objects, kind, name=None):
    [found] = [each for each in objects if each["kind"] == kind and name in (None, each["metadata"]["name"])]
    return found


def environment(objects, container):
    """The variables that the kubelet would give a container in the namespace `default`."""
    found = {}
    for source in container.get("envFrom", ()):
        if "configMapRef" in source:
            found.update(only(objects, "ConfigMap", source["configMapRef"]["name"])["data"])
        else:
            secret = only(objects, "Secret", source["secretRef"]["name"])
            found.update({name: base64.b64decode(value).decode() for name, value in secret["data"].items()})
    for variable in container.get("env", ()):
        fields = {"metadata.namespace": "default", "metadata.labels['topology.kubernetes.io/zone']": "zone-a"}
        found[variable["name"]] = variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
    return found
