"""A real S3 server on loopback: MinIO where it is installed, or else moto; SeaweedFS on request."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY, SECRET, BUCKET = "testuser", "test-secret-key", "ckpt"
# Keeps the AWS libraries away from the user's own accounts and from cloud metadata services.
AWS_ENV = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
_SEAWEEDFS = [
    "-master.peers=none",
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=128",
    "-volume.max=0",
    "-s3",
    "-s3.port.iceberg=0",
]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}")
        time.sleep(0.05)
    return value


def client_for(endpoint):
    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}),
    )


class S3Server:
    def __init__(self, folder, kind=None, env=None, host="127.0.0.1", port=None):
        self.folder = Path(folder)
        self.kind = kind or ("minio" if shutil.which("minio") else "moto")
        self.env = env or {}
        self.host, self.port = host, port or free_port()
        self.endpoint = f"http://{host}:{self.port}"
        self.client = client_for(self.endpoint)

    def __enter__(self):
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        command = [sys.executable, Path(__file__).with_name("moto_server.py"), "-H", self.host, "-p", str(self.port)]
        if self.kind == "minio":
            command = ["minio", "server", "--quiet", "--address", f"{self.host}:{self.port}", "data"]
        if self.kind == "seaweedfs":
            command = ["weed", "server", "-dir=data", f"-ip={self.host}", f"-ip.bind={self.host}", *_SEAWEEDFS]
            ports = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
            command += [f"-s3.port={self.port}", *(f"-{name}={free_port()}" for name in [*ports, "s3.port.grpc"])]
            command += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
        env = {
            **os.environ,
            **AWS_ENV,
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
            **self.env,
        }
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        try:
            wait_until(self._has_bucket, f"{self.kind} to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def _has_bucket(self):
        try:
            if not any(bucket["Name"] == BUCKET for bucket in self.client.list_buckets()["Buckets"]):
                self.client.create_bucket(Bucket=BUCKET)
        except (BotoCoreError, ClientError):
            return False
        return True

    def new_prefix(self):
        return f"t{uuid.uuid4().hex[:10]}"

    def uri(self, prefix, port=None):
        """A URI as Ray takes it. `port` sends it through a proxy."""
        return f"s3://{BUCKET}/{prefix}?endpoint_override={self.host}:{port or self.port}&scheme=http"

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def delete(self, prefix):
        for key in self.keys(prefix):
            self.client.delete_object(Bucket=BUCKET, Key=key)
