"""Hands the start of a Ray worker, or of a test's driver, to `server.py`, and stands in for it until it ends."""

import json
import os
import socket
import sys

script = sys.orig_argv[1] if len(sys.orig_argv) > 1 else ""
if "WARM_SOCKET" in os.environ and script.endswith(("/setup_worker.py", "/jobs/driver.py", "/finetune.py")):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["WARM_SOCKET"])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([sys.orig_argv[1:], dict(os.environ), os.getcwd()]).encode() + b"\n")
        status = server.recv(1)
    os._exit(status[0] if status else 1)
