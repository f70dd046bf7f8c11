"""A new commit of files that are stored already. A manifest is never rewritten, so this is how one gains a score."""

from dataclasses import replace
from datetime import datetime, timezone

from ..cluster.group import Group
from ..cluster.run import Run
from ..core.manifest import Manifest
from ..store.backends.backend import join
from ..store.records import commit
from ..store.transfer.copy import copy_files
from ..store.transfer.remote import Remote


def recommit(group: Group, run: Run, source: Remote, name: str, draft: Manifest) -> Manifest | None:
    """All ranks call it. Rank 0's `draft` lists the files of the checkpoint at `source`, and it gets the manifest."""
    remote, now = run.store(group).remote, datetime.now(timezone.utc).isoformat(timespec="seconds")
    manifest = replace(draft, time=now, attempt=run.claim.attempt)

    def copy() -> None:
        commit.announce(remote, run.claim, name, draft.folder, {entry.path: entry.size for entry in draft.files})
        copy_files(source.below(draft.folder), remote.below(join(name, draft.folder)), draft.files, group.pulse)
        commit.commit(remote, run.claim, name, manifest)

    group.decide(f"commit {name}", copy)
    return None if group.rank else manifest
