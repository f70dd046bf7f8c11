"""Hands the start of a Ray worker, or of a test's driver, to `server.py`, and stands in for it until it ends."""

import gc
import json
import os
import socket
import sys

if "GC_THRESHOLD" in os.environ:
    gc.set_threshold(int(os.environ["GC_THRESHOLD"]))

SCRIPTS = ("/default_worker.py", "/jobs/driver.py", "/jobs/local_driver.py", "/finetune.py", "/elastic.py")
if "WARM_SOCKET" in os.environ and any(argument.endswith(SCRIPTS) for argument in sys.orig_argv[1:3]):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["WARM_SOCKET"])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([sys.orig_argv[1:], dict(os.environ), os.getcwd()]).encode() + b"\n")
        status = server.recv(1)
    os._exit(status[0] if status else 1)
