"""The cases of `make gpu-test` that need no Ray. On the CPU, tagged storages stand for a GPU's."""

import os
import tempfile
import traceback
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import leaks
from harness.s3 import free_port
from harness.second_device import RealGpu, Tagged
from ray_ckpt_bridge import Checkpointer
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by
from ray_ckpt_bridge.state.staging.stager import Stager


class Assigning:
    """As many averages of weights do, it keeps the tensors that `load_state_dict` is given."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def assigned_state(devices, folder):
    with Checkpointer(folder, {"ema": Assigning(mean=devices.put(torch.ones(3)), count=torch.ones(1))}) as checkpoints:
        checkpoints.save(1)
    devices.restart()
    with Checkpointer(folder, {"ema": (ema := Assigning())}) as checkpoints:
        checkpoints.resume()
    found = {name: (devices.where(each), each.tolist()) for name, each in ema.values.items()}
    assert found == {"mean": (devices.current, [1, 1, 1]), "count": ("cpu", [1])}, found


class Stream:
    """It has no length, so Lightning reads a batch ahead."""

    def __init__(self, devices):
        self.devices, self.at = devices, 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield self.devices.put(torch.full((1, 4), float(self.at)))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def fit_on_a_stream(devices, folder, state, stop_at=None, **options):
    """Saves at step 2. Returns the number and the device of each batch, as the loader gave it."""
    assert find_spec("lightning") or find_spec("pytorch_lightning"), "it needs lightning, which this environment lacks"
    from ray_ckpt_bridge.lightning import RayTrainReportCallback
    from ray_ckpt_bridge.lightning.lightning_api import pl

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            if self.global_step == stop_at:
                raise InterruptedError
            seen.append((int(batch[0, 0]), devices.where(batch)))
            return batch

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    seen, callback = [], RayTrainReportCallback(every_n_train_steps=2, background=False)
    callback._named = state  # prepare_trainer takes only Ray's strategies
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(
        accelerator=devices.accelerator, devices=1, max_epochs=1, default_root_dir=folder, callbacks=[callback], **quiet
    )
    with hosted_by(LocalHost(folder / "run")), suppress(InterruptedError):
        trainer.fit(Net(), Stream(devices), **options)
    return seen


def lightning(devices, folder):
    fit_on_a_stream(devices, folder, {"ema": Assigning(mean=devices.put(torch.ones(3)))}, stop_at=3)
    devices.restart()
    batches = fit_on_a_stream(devices, folder, {"ema": (ema := Assigning())})
    assert batches == [(number, devices.current) for number in (3, 4, 5, 6)], batches
    assert devices.where(ema.values["mean"]) == devices.current


def memory(devices, folder):
    """State that is made anew for each save and grows; a copy that is dropped unclosed; and then a fork."""
    device, codes = devices.accelerator, {"cudaHostRegister": [], "cudaHostUnregister": []}

    def noting(name, call):
        return lambda *args: codes[name].append(int(code := call(*args))) or code

    real = torch.cuda.cudart() if device == "cuda" else None
    runtime = real and SimpleNamespace(**{name: noting(name, getattr(real, name)) for name in codes})
    made = Assigning()
    with leaks.collector_off(), patch.object(torch.cuda, "cudart", lambda: runtime):
        before = leaks.tensor_bytes(), leaks.mapped_bytes()
        with Checkpointer(folder, {"made": made}) as checkpoints:
            for step in range(1, 9):
                made.state_dict = lambda step=step: {"gathered": torch.ones(step << 18, device=device)}
                checkpoints.save(step)
            checkpoints.wait()
            copies = (leaks.mapped_bytes() - before[1]) / (8 << 20)
            assert round(copies, 1) == 1, f"{copies} copies of the state are held"
        with Stager(print).intercepting(folder, lambda path: True):
            torch.save(made.state_dict(), folder / "dropped")
        left = leaks.tensor_bytes() - before[0], leaks.mapped_bytes() - before[1]
        assert left[0] < 1 << 20 and not left[1], f"{left} bytes of tensors and of buffers are left"
    assert list(codes.values()) == [[0] * 9 * bool(real)] * 2, codes
    loader = DataLoader(range(8), num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: bytes(1 << 22))
    assert len(list(loader)) == 8


def two_ranks(devices, folder):
    """NCCL refuses two ranks on one card, so they use gloo. As under NCCL, the default group takes no CPU tensor."""
    torch.multiprocessing.spawn(_one_of_two, (devices.accelerator, folder, free_port()), nprocs=2)


def _one_of_two(rank, device, folder, port):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    dist.init_process_group("cuda:gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    gradients = dist.new_group(backend="gloo")

    def train(name, last):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
        model = torch.nn.parallel.DistributedDataParallel(layers.to(device), process_group=gradients)
        state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters(), lr=0.05))}
        torch.manual_seed(rank)
        with Checkpointer(folder / name, state) as checkpoints:
            for step in (steps := range(checkpoints.resume() + 1, last + 1)):
                model(torch.randn(8, 4, device=device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 3:
                    checkpoints.save(step)
        return steps[0], [weight.tolist() for weight in model.parameters()]

    _, expected = train("whole", 6)
    train("stopped", 4)
    assert train("stopped", 6) == (4, expected), "the weights differ from those of a run that never stopped"
    dist.barrier(gradients)
    dist.destroy_process_group()


CASES = {"assigned-state": assigned_state, "lightning": lightning, "memory": memory, "two-ranks": two_ranks}


def run_all(on_gpu):
    """Returns the names of the cases that failed."""
    failed = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, nullcontext(RealGpu()) if on_gpu else Tagged().installed() as on:
            try:
                case(on, Path(folder))
                print(f"{name}: passed", flush=True)
            except Exception as error:
                print(f"{traceback.format_exc()}{name}: FAILED: {type(error).__name__}: {error}", flush=True)
                failed.append(name)
    return failed
