"""One job of 3 epochs of 4 steps, under each adapter or without this package.

`stop(done)` is called before each step. A job with `save_at` saves after that step and at the end.
"""

import hashlib
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE, ON_GPU
from ray_ckpt_bridge import Checkpointer
from tests.table.kinds import rank

EPOCHS, STEPS = 3, 12


def build(kind, loader):
    import lightning

    lightning.seed_everything(0, verbose=False)
    model = kind(outside := {}).to(DEVICE)
    data = loader()
    torch.manual_seed(rank())
    return model, data, outside


def outcome(model):
    """This rank's own."""
    held = [*model.state_dict().items(), ("random", torch.get_rng_state())]
    return hashlib.sha256(repr([(name, each.to_dense().tolist()) for name, each in held]).encode()).hexdigest()[:12]


def loop(kind, loader, folder, save_at=None, stop=lambda done: None, *, is_named=False):
    """A step at an epoch's end is saved on the last batch if it is 8, and else after the loop over batches."""
    model, data, outside = build(kind, loader)
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    schedule = model.make_schedule(optimizer := model.make_optimizer())
    state = {"parts": {"actor": (wrapped, optimizer)}, "schedule": schedule, "outside": outside}
    ours = Checkpointer(folder, state | ({"loader": data} if is_named else {}), background=False) if save_at else None
    with ours or nullcontext():
        step = ours.resume() if ours else 0
        for epoch in ours.epochs(EPOCHS) if ours else range(EPOCHS):
            model.before_epoch(epoch, optimizer)
            for each in (data, getattr(data, "sampler", None)) if is_named or not ours else ():
                getattr(each, "set_epoch", id)(epoch)
            for rows in ours.batches(data) if ours and not is_named else data:
                stop(step)
                model.before_step(step, optimizer)
                wrapped(rows)["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                step += 1
                if ours and (ours.due(step) or step == save_at != 4):
                    ours.save(step)
            if step == save_at == 4:
                ours.save(step)
    return outcome(model)


def named_loader(*args, **options):
    return loop(*args, **options, is_named=True)


def lightning(kind, loader, folder, save_at=None, stop=lambda done: None):
    from harness.jobs import lightning_recipes as recipes
    from ray_ckpt_bridge.lightning import RayTrainReportCallback

    model, data, outside = build(kind, loader)

    class Module(recipes.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = model

        def on_train_epoch_start(self):
            model.before_epoch(self.current_epoch, self.trainer.optimizers[0])

        def on_train_batch_start(self, batch, index):
            stop(self.global_step)
            model.before_step(self.global_step, self.trainer.optimizers[0])

        def training_step(self, batch):
            return model(batch)["loss"]

        def configure_optimizers(self):
            schedule = model.make_schedule(optimizer := model.make_optimizer())
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    ours = [RayTrainReportCallback(None, False, 99, every_n_train_steps=save_at, background=False)] if save_at else []
    for callback in ours:
        callback._named = {"outside": outside}  # Ray's prepare_trainer would insist on its own strategies
    settings = {"max_epochs": EPOCHS, "use_distributed_sampler": False, "default_root_dir": folder}
    recipes.build("ddp" if dist.is_initialized() else None, *ours, accumulate_grad_batches=1, **settings).fit(
        Module(), data
    )
    return outcome(model)


def trainer(kind, loader, folder, save_at=None, stop=lambda done: None):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer

    model, data, outside = build(kind, loader)

    class Own(Trainer):
        def get_train_dataloader(self):
            return data

        def compute_loss(self, wrapped, rows, **options):
            return wrapped(rows)["loss"]

        def _get_num_items_in_batch(self, *args):
            return None

        def _prepare_inputs(self, rows):
            return rows

        def floating_point_ops(self, rows):
            return 0

    class Hooks(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **others):
            model.before_epoch(state.global_step // 4, optimizer)

        def on_step_begin(self, args, state, control, **others):
            stop(state.global_step)
            model.before_step(state.global_step, optimizer)

    saving = {"save_steps": save_at} if save_at else {"save_strategy": "no"}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    args = TrainingArguments(
        folder,
        max_steps=STEPS,
        use_cpu=not ON_GPU,
        max_grad_norm=0,
        ddp_find_unused_parameters=False,
        **saving,
        **quiet,
    )
    optimizers = (optimizer := model.make_optimizer()), model.make_schedule(optimizer)
    callbacks = [Hooks(), *([RayTrainReportCallback(background=False)] if save_at else [])]
    own = Own(model, args, train_dataset=range(12), optimizers=optimizers, callbacks=callbacks)
    own.training_step = partial(own.training_step)  # as a script may wrap it
    torch.manual_seed(rank())
    (prepare_trainer(own, {"outside": outside}) if save_at else own).train()
    return outcome(model)


ADAPTERS = {each.__name__: each for each in (loop, named_loader, lightning, trainer)}
