"""Imports torch, Transformers and Ray once, and forks a process for each request.

The workers are Ray's own, each in its own process; they only skip some 15 s of imports. Each loads the package under
test afresh, unless WARM_PACKAGE=1.
"""

import argparse
import ctypes
import gc
import importlib
import json
import logging
import os
import pkgutil
import runpy
import signal
import socket
import struct
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import version

MODULES = [
    "ray.train.torch", "torch.distributed.checkpoint.state_dict", "torch._dynamo", "boto3", "boto3.s3.inject", "pytest",
    "torchdata.stateful_dataloader", "pydantic.v1", "deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer",
    "cpuinfo",
]  # fmt: skip
TRANSFORMERS = [  # unless WARM_TRANSFORMERS=0
    "ray.train.huggingface.transformers", "ray.data", "ray.tune", "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2", "peft", "trl.trainer.sft_trainer",
]  # fmt: skip
LIGHTNING = ["ray.train.lightning", "lightning.pytorch"]  # with WARM_LIGHTNING=1
PACKAGE = "ray_ckpt_bridge"


def fill_caches(with_transformers, with_the_package):
    """Each of these would take every worker some tenths of a second. One that is not found only costs that time."""

    def call(name, *arguments):
        with suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(name)(*arguments)

    def remember(module, name):
        with suppress(KeyError, AttributeError):
            setattr(sys.modules[module], name, cache(getattr(sys.modules[module], name)))

    with suppress(KeyError):  # or DeepSpeed compiles, for a minute, collectives that only inference on CPUs uses
        sys.modules["deepspeed.ops"].__compatible_ops__["deepspeed_shm_comm"] = False
    remember("cpuinfo", "get_cpu_info")  # DeepSpeed asks it, and it starts two interpreters
    call("cpuinfo:get_cpu_info")
    if with_transformers:
        remember("accelerate.utils.imports", "_is_package_available")  # it reads metadata at every step
        call("transformers.conversion_mapping:get_checkpoint_conversion_mapping", "gpt2")
    if with_the_package:
        package = importlib.import_module(PACKAGE)
        left_out = set() if with_transformers else {"RayTrainReportCallback", "prepare_trainer"}
        for name in set(package.__all__) - left_out:
            getattr(package, name)
        call(f"{PACKAGE}.store.installed:installed_versions")
        if settings := call(f"{PACKAGE}.store.backends.s3_client:S3Settings"):
            call(f"{PACKAGE}.store.backends.s3_client:connect", settings, 1)  # it sends nothing
        if with_transformers:
            call(f"{PACKAGE}.state.classes:assigned_by", sys.modules["transformers.trainer"].Trainer)


def make_way_for_another_copy():
    """Forget the package, if this process's PYTHONPATH leads to another than the one that was imported."""
    loaded, wanted = sys.modules.get(PACKAGE), PathFinder.find_spec(PACKAGE)
    if loaded and wanted and loaded.__file__ != wanted.origin:
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]
        logging.getLogger(PACKAGE).filters.clear()
        logging.getLogger(PACKAGE).handlers.clear()


def enter_namespaces_of(client):
    pid = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    for kind in ("net", "uts", "mnt"):
        if os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(f"/proc/{pid}/ns/{kind}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter the {kind} namespace"


def become(client):
    _, descriptors, _, _ = socket.recv_fds(client, 1, 3)
    argv, env, cwd = json.loads(client.makefile().readline())
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setsid()
    enter_namespaces_of(client)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def die_with_the_stand_in():
        with suppress(OSError):
            client.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_the_stand_in, daemon=True).start()
    if argv[0].endswith("setup_worker.py"):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--serialized-runtime-env-context", dest="context")
        parser.add_argument("--language")
        setup, argv = parser.parse_known_args(argv[1:])
        os.environ.update(json.loads(setup.context or "{}").get("env_vars") or {})
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    make_way_for_another_copy()
    if argv[0].endswith("/elastic.py"):  # it imports the example beside it
        sys.path.insert(0, os.path.dirname(argv[0]))
    sys.argv, status = argv, 0
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as request:
        status = int(bool(request.code))
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    client.send(bytes([status]))
    os._exit(status)


def main(path):
    # An older Ray reads the worker's job from the environment when it is imported.
    rays_too = tuple(map(int, version("ray").split(".")[:2])) >= (2, 61)
    with_transformers = os.environ.get("WARM_TRANSFORMERS") != "0"
    modules = MODULES + TRANSFORMERS if with_transformers else MODULES
    modules = modules + LIGHTNING if os.environ.get("WARM_LIGHTNING") == "1" else modules
    for name in (name for name in modules if rays_too or not name.startswith("ray")):
        with suppress(ImportError, RuntimeError):  # an older stack lacks some
            importlib.import_module(name)
    fill_caches(with_transformers, rays_too and os.environ.get("WARM_PACKAGE") == "1")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(64)
        while True:
            client, _ = listener.accept()
            if os.fork() == 0:
                listener.close()
                try:
                    become(client)
                finally:
                    os._exit(1)
            client.close()


if __name__ == "__main__":
    main(sys.argv[1])
