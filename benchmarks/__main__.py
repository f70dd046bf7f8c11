"""`make bench`. Most parts need root, `minio`, `s5cmd` and `tc`. See docs/performance.md."""

import argparse
import json
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

from harness.machines import run_among_machines

from . import report

CAPPED = {"RATE": "1gbit", "FLOW": "70mbit"}
RESULTS = Path(__file__).with_name("results")
PARTS = {
    "pause": ("benchmarks.pause", [], {**CAPPED, "FABRIC": "10gbit"}),
    "resume": ("benchmarks.resume", [], {"RATE": "300mbit", "FABRIC": "10gbit"}),
    "snapshots": ("benchmarks.snapshots", [], {"RATE": "300mbit", "FABRIC": "10gbit"}),
    "peers": ("benchmarks.peers", [], {"RATE": "300mbit", "FABRIC": "10gbit"}),
    "steps": ("benchmarks.steps", [], CAPPED),
    "series": ("benchmarks.series", [], {}),
    "capped": ("benchmarks.transfer", ["capped"], CAPPED),
    "uncapped": ("benchmarks.transfer", ["uncapped"], {}),
    "coordination": ("benchmarks.coordination", [], {}),
    "cli": None,
    "seeking": None,
    "resume_check": None,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--only", nargs="+", default=[], help="some rows of a part")
    options = parser.parse_args()
    parts = options.parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    if set(parts) - {"seeking", "resume_check"} and (
        os.geteuid() or not all(map(shutil.which, ["minio", "s5cmd", "tc"]))
    ):
        sys.exit("The benchmark needs root, and minio, s5cmd and tc on PATH. conda-forge has the first two.")
    RESULTS.mkdir(exist_ok=True)
    for part in parts:
        path = RESULTS / f"{part}.json"
        if PARTS[part]:
            module, arguments, links = PARTS[part]
            run_among_machines(module, path, *arguments, *options.only, **links)
        else:
            path.write_text(json.dumps(import_module(f"benchmarks.{part}").measure()))
        results = json.loads(path.read_text())
        print(f"== {part}", *(f"{name}: {json.dumps(value)}" for name, value in results.items()), sep="\n", flush=True)
        if part == "pause" and not options.only:
            report.chart(results, RESULTS / "pause.svg")


if __name__ == "__main__":
    main()
