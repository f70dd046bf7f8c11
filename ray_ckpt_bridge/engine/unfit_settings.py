"""Settings under which a save would be unfinished, or an elastic job could not be resized."""

from ..cluster.hosts.host import Host
from ..core.errors import ConfigurationError
from ..upstream import deepspeed_api, fsdp_api
from .parts import Job


def refuse_a_late_writer(job: Job) -> None:
    for config, _ in job.deepspeed_settings():
        if setting := deepspeed_api.late_writer(config):
            raise ConfigurationError(
                f"With {setting}, DeepSpeed goes on writing after a save has returned, so a checkpoint could be stored "
                f"unfinished. Remove {setting} from the DeepSpeed configuration. Uploads need no such setting to run "
                "in the background."
            )


def require_resizable(job: Job, host: Host) -> None:
    """Once the optimizers are built, so that no elastic job finds out after its first lost node."""
    if host.is_elastic and (reason := _why_it_cannot_be_resized(job, host)):
        raise ConfigurationError(
            f"This job is elastic, but could not resume on another number of workers: {reason}. Change that, or give "
            "ScalingConfig one number of workers."
        )


def _why_it_cannot_be_resized(job: Job, host: Host) -> str | None:
    if host.may_be_alone and any(map(fsdp_api.fails_on_one_rank, job.modules().values())):
        return "FSDP1 fails on one worker where a wrapped layer is frozen, as under LoRA, and FSDP2 does not"
    reasons = (deepspeed_api.why_it_cannot_convert(*each) for each in job.deepspeed_settings())
    return next(filter(None, reasons), None) or job.why_it_cannot_be_resized()
