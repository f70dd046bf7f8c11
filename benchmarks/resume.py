"""A resume on three empty nodes, with a slow link to the store and a fast one between them."""

import json
import re
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from harness.jobs.job import Job
from harness.machines import Machines, store
from ray_ckpt_bridge import prepare_trainer

from .pause import LAYOUTS, MB, real_model

LINK = 300e6 / 8  # bytes a second, between one node and the store


def one_step(layout):
    """The second time, it only loads."""
    prepare_trainer(real_model(600 * MB, layout, max_steps=1)).train()


def sent_by_the_store():
    """With TCP's own headers. The store has the bridge's address, and the nodes' own traffic does not count there."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[8]) for line in lines if "br0:" in line)


def main(path, *only):
    results = {}
    with store() as s3, Machines(nodes=3) as machines, tempfile.TemporaryDirectory() as folder:

        def resume(job, layout, empty):
            machines.remove_outputs(*empty)
            before = sent_by_the_store()
            with redirect_stdout(None):
                done = job.submit(partial(one_step, layout), workers=3).succeeded(timeout=900)
            size, took = job.store.latest().size, re.search(r"disk\(s\) in ([\d.]+) s", done.log)
            return took and {
                "checkpoint MB": round(size / MB),
                "read from the store, over its size": round((sent_by_the_store() - before) / size, 3),
                "seconds": float(took[1]),
                "over the whole on one link": round(float(took[1]) / (size / LINK), 2),
            }

        for layout in only or LAYOUTS:
            job = Job(machines, s3, tempfile.mkdtemp(dir=folder))
            resume(job, layout, machines.nodes)
            results[layout] = resume(job, layout, machines.nodes)
            if layout == "ddp":
                results["ddp, one node empty"] = resume(job, layout, [3])
            print(layout, results[layout], flush=True)
            s3.delete(job.prefix)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import resume  # so that workers import the job by name

    resume.main(*sys.argv[1:])
