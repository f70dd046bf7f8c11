"""Where only `pytorch_lightning` can be imported: prints the weights of a plain run, and of a resumed one."""

import sys
from contextlib import suppress
from pathlib import Path

from lightning_utilities.core.imports import RequirementCache


def main(folder):
    from harness.jobs.cues import digest
    from harness.jobs.lightning_recipes import Net, pl, shuffled
    from ray_ckpt_bridge.lightning import RayTrainReportCallback

    class Stop(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5:
                raise InterruptedError

    def fit(*callbacks):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        settings = {"enable_model_summary": False, "limit_val_batches": 0, "default_root_dir": folder, **quiet}
        pl.seed_everything(0, verbose=False)
        pl.Trainer(accelerator="cpu", max_steps=15, callbacks=[*callbacks], **settings).fit(net := Net(), shuffled())
        print(digest(net))

    assert pl.__name__ == "pytorch_lightning"
    fit()
    with suppress(InterruptedError):
        fit(RayTrainReportCallback(every_n_train_steps=4), Stop())
    fit(RayTrainReportCallback())


if __name__ == "__main__":
    sys.modules.update(lightning=None, transformers=None)
    is_met = RequirementCache.__bool__  # torchmetrics asks the installer's records whether it can import
    RequirementCache.__bool__ = lambda self: "transformers" not in str(self.requirement) and is_met(self)
    main(Path(sys.argv[1]))
