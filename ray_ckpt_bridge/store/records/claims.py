"""Claims: an empty object for each attempt, of which the greatest owns the run. No conditional write is needed."""

from ...core import names
from ...core.errors import ConfigurationError, SupersededError
from ...core.names import Claim
from .. import catalog
from ..backends.backend import join
from ..transfer.remote import Remote


def listed(run: Remote) -> list[Claim]:
    return names.parse_claims(run.children(names.ATTEMPTS))


def folders(run: Remote) -> list[str]:
    """Every path at which a checkpoint or an export may be stored."""
    parents = ["", *(join(names.EXPORTS, name) for name in run.children(names.EXPORTS))]
    return [join(parent, name) for parent in parents for name in run.children(parent)]


def in_names(run: Remote) -> set[Claim]:
    """The claims that appear in the names of the run's checkpoints, exports and kept copies."""
    paths = folders(run) + catalog.folders_below(run, names.KEPT)
    return {ours.claim for path in paths if (ours := names.parse(path.rpartition("/")[2]))}


def take(run: Remote, run_id: str) -> Claim:
    """Claim the run. A driver that another has replaced is refused, however often Ray restarts its workers."""
    if not names.parse_claims([str(Claim(1, run_id))]):
        raise ConfigurationError(f"The run id {run_id!r} cannot name a claim. Use lower-case letters and digits.")
    claims = listed(run)
    if claims and claims[-1].run_id != run_id and any(claim.run_id == run_id for claim in claims):
        raise _superseded(run, claims[-1])
    # Folders that were copied in have another run's attempt numbers, and our saves must sort after them.
    claim = Claim(max((each.attempt for each in [*claims, *in_names(run)]), default=0) + 1, run_id)
    run.write(f"{names.ATTEMPTS}/{claim}", b"")
    check(run, claim)
    return claim


def check(run: Remote, claim: Claim) -> None:
    newest = max(listed(run), default=claim)
    if newest > claim:
        raise _superseded(run, newest)


def _superseded(run: Remote, newest: Claim) -> SupersededError:
    return SupersededError(
        f"A newer job (attempt {newest.attempt}, run id {newest.run_id}) has taken over {run.uri()}, so this "
        "one stops. Jobs that should run side by side each need their own RunConfig(name=...)."
    )
