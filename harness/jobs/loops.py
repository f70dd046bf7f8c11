"""A tiny plain loop: dropout, a batch norm, a shuffled loader, and four steps to an epoch on two ranks."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.device import ACCELERATOR, DEVICE


def network(width=16):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1)]
    return torch.nn.Sequential(*layers).to(DEVICE)


def fsdp2(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh(ACCELERATOR, (dist.get_world_size(),)))


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    model = FullyShardedDataParallel(model, device_id=torch.device(DEVICE), use_orig_params=True)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    return model


class Factored(torch.optim.Optimizer):
    """Its state has another shape than its weights, as Adafactor's has."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                squares = weight.grad.square()
                squares = squares.sum(1, keepdim=True) if weight.dim() > 1 else squares
                total = self.state[weight]["rows"] = self.state[weight].get("rows", 1e-3) + squares
                weight -= group["lr"] * weight.grad / total.sqrt()


def rows(count=32):
    return list(torch.randn(count, 5, generator=torch.Generator().manual_seed(1)))


def shuffled(data, **options):
    size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    return StatefulDataLoader(data, 4, sampler=DistributedSampler(data, size, rank), **options)


def loop_state(wrap=DistributedDataParallel, loader=shuffled, optimizer=torch.optim.AdamW, width=16):
    model = wrap(network(width))
    optimizer = optimizer(model.parameters(), lr=0.05)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "loader": loader(rows()),
        "progress": {"epoch": 0},
    }


def steps_of(state, step=0, epochs=3, after_epoch=lambda step: None):
    """Train, and yield each step with its batch and its loss."""
    model, optimizer, schedule, loader, progress = (
        state[name] for name in ("model", "optimizer", "schedule", "loader", "progress")
    )
    while progress["epoch"] < epochs:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(progress["epoch"])
        for batch in loader:
            loss = (model(batch[:, :4].to(DEVICE)) - batch[:, 4:].to(DEVICE)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            step += 1
            yield step, batch, loss
        progress["epoch"] += 1
        after_epoch(step)
