"""What the engine needs from whatever has started the ranks."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from ...store.checkpoints import CheckpointStore
from ..agent.client import Site


class Retention(NamedTuple):
    keep: int | None = None
    key: str | None = None
    mode: str = "max"


class Notice(NamedTuple):
    """A warning that nodes of this job are about to go away."""

    nodes: list[str]
    deadline: float | None  # Unix time


class Host(ABC):
    """This process as one rank of a job."""

    rank: int
    size: int
    neighbours: int  # the ranks on this node
    node: str
    node_id = ""  # Ray's, which a node that takes its place and its address does not share
    run_name: str
    handle: Any = None  # the host's own object for this start of the workers
    filesystem: Any
    path: str  # of the run's folder, within `filesystem`
    run_id: str  # the same across one driver's retries
    channel = ""  # tells this attempt's groups from earlier ones in the same key-value store
    retention = Retention()
    is_elastic = False  # whether Ray may change the number of workers
    may_be_alone = False  # whether it may go down to one
    goes_on = True  # whether the job may do more under this run once training has returned
    announces_its_end = False  # whether we hear when the training function has ended
    reports_late = True  # whether a checkpoint may be reported some steps after it was named
    reports_alone = False  # whether a rank may report without the others
    validation: Any = False  # what Ray is to validate each checkpoint by, as in `ray.train.report`

    @abstractmethod
    def listed(self, store: CheckpointStore) -> list[str]:
        """The folders that Ray knows as this run's checkpoints."""

    @abstractmethod
    def report(self, name: str, metrics: dict[str, Any]) -> None:
        """Register a folder that is already stored. All ranks call it."""

    def site(self) -> Site | None:
        """None where nodes have no agent."""
        return None

    def next_name(self) -> str | None:
        """The name that Ray will give the next checkpoint, where it does not let us choose."""
        return None

    def starting_point(self) -> Any:
        """A checkpoint of another run that Ray was told to start from."""
        return None

    def notice(self) -> Notice | None:
        return None

    def lost_nodes(self) -> list[str]:
        """The ids of the cluster's nodes that have died."""
        return []

    def id_columns(self) -> dict[str, str]:
        """Of the datasets that have a `DatasetCheckpointConfig`, by their names."""
        return {}

    def reports(self) -> int:
        """Grows with each report, also with the user's own."""
        return 0

    def datasets(self) -> dict[str, Any]:
        """This worker's shard of each of the job's datasets, by their names. None if it has not been taken yet."""
        return {}

    def forget(self, names: list[str]) -> None:  # noqa: B027
        """Take checkpoints off Ray's list, and so out of its `Result` and its retention. Their files stay."""

    def stop_retries(self) -> None:  # noqa: B027
        """Ask Ray not to start the workers again. Each new start would be refused, but some jobs retry for ever."""

    def retry_once(self, failure: str, attempt: int) -> None:  # noqa: B027
        """As `stop_retries`, if another attempt of this job has had that failure."""
