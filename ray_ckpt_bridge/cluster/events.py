"""What happens in a run. `emit` logs an event, adds it to the run's history, and updates Ray's metrics."""

import logging
from typing import Any

from ray.util.metrics import Counter, Gauge, Histogram

from ..core.log import logger
from .hosts.host import Host
from .recorder import Recorder

_SECONDS = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000]
_SAID_BY_FACTS = ("saved", "resumed")


class Events:
    def __init__(self, host: Host) -> None:
        def make(kind: type, name: str, description: str, *tags: str, **options: object) -> Any:
            metric = kind(f"ckpt_{name}", description=description, tag_keys=("run", *tags), **options)  # Ray adds ray_
            return metric.set_default_tags({"run": host.run_name})

        self.history = Recorder(host)
        self._pause = make(Histogram, "pause_seconds", "Time that training stood still for a save", boundaries=_SECONDS)
        self._upload = make(Histogram, "upload_seconds", "Time from a save's start to its commit", boundaries=_SECONDS)
        self._bytes = make(Counter, "saved_bytes", "Bytes of committed checkpoints")
        self._retries = make(Counter, "retries", "Storage requests that were tried again")
        self._fallbacks = make(Counter, "fallbacks", "Damaged checkpoints that a resume passed over")
        self._checks = make(Counter, "resume_checks", "Resumes, by how their first steps repeated", "outcome")
        self._last_commit = make(Gauge, "last_commit_timestamp_seconds", "Unix time of the newest commit")

    def emit(self, kind: str, about: str | int = "", *, warning: bool = False, **facts: Any) -> None:
        """`about` is a message to log, or a step. Rank 0 calls it, except for a retry, which any rank may make."""
        message, step = (about, facts.pop("step", None)) if isinstance(about, str) else ("", about)
        if message:
            logger.log(logging.WARNING if warning else logging.INFO, message)
        committed = facts.pop("committed", None)
        self.history.add(kind, step, facts if kind in _SAID_BY_FACTS else {"message": message or None, **facts})
        if committed:
            self._last_commit.set(committed.timestamp())
        if kind == "saved":
            self._pause.observe(facts["paused"])
            self._upload.observe(facts["uploading"])
            self._bytes.inc(facts["size"])
        elif kind == "retry":
            self._retries.inc()
        elif kind == "fallback":
            self._fallbacks.inc()
        elif kind == "resume_check":
            self._checks.inc(tags={"outcome": facts["outcome"]})
