"""600 MB from one node to another: verified and written, as in a resume, and over a plain socket."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core.manifest import FileEntry, block_size_for
from ray_ckpt_bridge.store.transfer.blocks import largest_first
from ray_ckpt_bridge.store.transfer.download import download, in_this_process
from ray_ckpt_bridge.store.transfer.fill import Route
from ray_ckpt_bridge.store.transfer.peers import Offers, Peer, serving
from ray_ckpt_bridge.store.transfer.upload import block_hashes

from .report import summary
from .transfer import COPY, MB, SOURCE, checkpoint, fill, touch_memory

GIVER, SECRET, SIZES = "10.77.0.11", "the benchmark's", checkpoint(600 * MB)


def give(note):
    fill(SIZES)
    entries = [
        FileEntry(path, size, 0, block_size_for(size), block_hashes(SOURCE / path)) for path, size in SIZES.items()
    ]
    (offers := Offers(Path("/scratch/offers"))).folder.mkdir()
    for block in largest_first(entries):
        offers.add(block.entry.path, block.offset, SOURCE / block.entry.path)
    with serving(GIVER, offers.folder, SECRET) as port, socket.create_server((GIVER, 0)) as plain:
        Path(note).write_bytes(pickle.dumps((entries, port, plain.getsockname())))
        print(flush=True)
        while True:
            with plain.accept()[0] as taker:
                for path in SIZES:
                    with open(SOURCE / path, "rb") as file:
                        taker.sendfile(file)


def take(note):
    entries, port, plain = pickle.loads(Path(note).read_bytes())
    route, no_store = Route(Peer(GIVER, port, SECRET), waits=True), CheckpointStore("/scratch/nothing").remote
    routes = {(block.entry.path, block.number): route for block in largest_first(entries)}

    def ours():
        download(
            no_store,
            entries,
            COPY,
            overwrite=True,
            mover=lambda fill, *rest: in_this_process(replace(fill, routes=routes), *rest),
        )

    def plain_socket():
        with socket.create_connection(plain) as link:
            buffer = bytearray(MB)
            while link.recv_into(buffer):
                pass

    seconds = {ours: [], plain_socket: []}
    for _ in range(9):
        for way in seconds:
            shutil.rmtree(COPY, ignore_errors=True)
            touch_memory(1200 * MB)
            began = time.monotonic()
            way()
            seconds[way].append(time.monotonic() - began)
    Path(note).write_text(json.dumps({way.__name__: summary(values) for way, values in seconds.items()}))


if __name__ == "__main__":
    path, *role = sys.argv[1:]
    if role:
        {"give": give, "take": take}[role[0]](path)
    else:
        command, env = [sys.executable, "-m", __spec__.name, path], {**os.environ, "PYTHONPATH": os.getcwd()}
        with subprocess.Popen(["on-node", "1", *command, "give"], env=env, stdout=subprocess.PIPE) as giver:
            try:
                giver.stdout.readline()
                subprocess.run(["on-node", "2", *command, "take"], env=env, check=True)
            finally:
                giver.kill()
