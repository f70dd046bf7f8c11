"""Short attempts of a Trainer in this process, on a `LocalRun`."""

from contextlib import suppress

from harness.jobs.recipes import build
from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer
from tests.local_runs import LocalRun, Stopped, at, stop


def attempt(folder, make=build, *, stop_at=None, prepared=True, state=None, resume=None, **options):
    """Four steps with a save after every second, on an empty disk. Returns the Trainer."""
    with LocalRun(folder, folder / "out").attempt(), suppress(Stopped):
        trainer = make(output_dir=str(folder / "out"), max_steps=4, save_steps=2)
        stopping = at("step_begin", -1 if stop_at is None else stop_at, stop)
        trainer.callback_handler.callbacks += [stopping, RayTrainReportCallback(**options)]
        (prepare_trainer(trainer, state=state) if prepared else trainer).train(resume)
    return trainer


def committed(folder):
    return sorted(found.step for found in LocalRun(folder).store.list() if found.usable)
