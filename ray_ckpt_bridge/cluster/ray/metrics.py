"""What Ray's Prometheus endpoint shows of a run. Ray puts `ray_` before each name."""

from ray.util.metrics import Counter, Gauge, Histogram

_SECONDS = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000]


class Metrics:
    def __init__(self, run_name: str) -> None:
        def make(kind: type, name: str, description: str, *tags: str, **options: object) -> Counter:
            metric = kind(f"ckpt_{name}", description=description, tag_keys=("run", *tags), **options)
            return metric.set_default_tags({"run": run_name})

        self.pause = make(Histogram, "pause_seconds", "Time that training stood still for a save", boundaries=_SECONDS)
        self.upload = make(Histogram, "upload_seconds", "Time from a save's start to its commit", boundaries=_SECONDS)
        self.bytes = make(Counter, "saved_bytes", "Bytes of committed checkpoints")
        self.retries = make(Counter, "retries", "Storage requests that were tried again")
        self.fallbacks = make(Counter, "fallbacks", "Damaged checkpoints that a resume passed over")
        self.resume_checks = make(Counter, "resume_checks", "Resumes, by how their first steps repeated", "outcome")
        self.last_commit = make(Gauge, "last_commit_timestamp_seconds", "Unix time of the newest commit")
