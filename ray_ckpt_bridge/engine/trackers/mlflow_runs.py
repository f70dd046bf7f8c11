"""Going on in an MLflow run, whose parameters can never change."""

from collections.abc import Mapping
from typing import Any

from ...core.log import logger
from ...core.units import some

TAG = "ray_ckpt.now."


def can_go_on(client: Any, run_id: str, experiment: str | None) -> bool:
    """Not if the run was deleted, or the job now names another server or experiment. An outage raises."""
    from mlflow.exceptions import MlflowException

    try:
        info = client.get_run(run_id).info
        is_elsewhere = experiment is not None and client.get_experiment(info.experiment_id).name != experiment
        obstacle = "was deleted" if info.lifecycle_stage != "active" else "is in another experiment" * is_elsewhere
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        obstacle = "is not on this server"
    if obstacle:
        logger.warning(f"The MLflow run {run_id} of the attempt before {obstacle}, so a new one begins.")
    return not obstacle


def new_parameters(client: Any, run_id: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the run lacks. MLflow would refuse one with a changed value, which becomes a tag instead."""
    data = client.get_run(run_id).data
    known = {key: str(value) for key, value in parameters.items() if key in data.params}
    changed = {key: now for key, now in known.items() if now != data.tags.get(_tag(key), data.params[key])}
    for key, now in changed.items():
        client.set_tag(run_id, _tag(key), now[:5000])
    if changed:
        logger.info(f"MLflow keeps a parameter's first value, so the tags {TAG}* have the new {some(changed)}.")
    return {key: value for key, value in parameters.items() if key not in known}


def _tag(key: str) -> str:
    return (TAG + key)[:250]
