"""A loop whose model is split by tensor parallelism, by FSDP, and among replicas."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness.device import ACCELERATOR, DEVICE
from harness.jobs.cues import digest, note
from ray_ckpt_bridge import Checkpointer


def loop(steps, replicas, shards, parts, width=301):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 512), nn.Tanh(), nn.Linear(512, width))
    mesh = init_device_mesh(ACCELERATOR, (replicas, shards, parts), mesh_dim_names=("replica", "shard", "part"))
    parallelize_module(model, mesh["part"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh["replica", "shard"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    with Checkpointer("out", {"model": model, "optimizer": optimizer}) as checkpoints:
        for step in range(checkpoints.resume() + 1, steps + 1):
            generator = torch.Generator().manual_seed(100 * step + dist.get_rank() // parts)
            model(torch.randn(4, width, generator=generator).to(DEVICE)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.save(step)
    moments = sum(state["exp_avg"].full_tensor().double().sum().item() for state in optimizer.state.values())
    note("weights", f"{digest(model)} {moments}")
