"""Accelerate's usual loop on Ray Train. Each of the six lines that differ from it says what stood there.

python accelerate_loop.py --storage-path s3://my-bucket/runs --name my-run
"""

import argparse

import ray.train.torch
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from ray_ckpt_bridge import Checkpointer  # was: nothing


def train(options):
    """Runs on every worker, and again from the top after every failure."""
    accelerator = Accelerator(cpu=not options.gpu, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=16, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    step = (checkpoints := Checkpointer("output", {"accelerator": accelerator})).resume()  # was: step = 0
    for _ in checkpoints.epochs(options.epochs):  # was: range(options.epochs)
        for features, targets in checkpoints.batches(loader):  # was: loader
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(features), targets))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            step += 1
            if checkpoints.due(step) or step % 16 == 0:  # was: if step % 16 == 0
                checkpoints.save(step)  # was: accelerator.save_state(f"output/step_{step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--storage-path", required=True, help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", default="accelerate-loop", help="the run's name: keep it to resume")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    failures = ray.train.FailureConfig(max_failures=10)
    run = ray.train.RunConfig(name=options.name, storage_path=options.storage_path, failure_config=failures)
    scaling = ray.train.ScalingConfig(num_workers=options.workers, use_gpu=options.gpu)
    ray.train.torch.TorchTrainer(lambda: train(options), scaling_config=scaling, run_config=run).fit()
