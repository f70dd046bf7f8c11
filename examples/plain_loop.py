"""A plain PyTorch loop that counts epochs. Run the same command again after any failure, and it resumes.

python plain_loop.py                                                    # in this process, into ./output
python plain_loop.py --storage-path s3://my-bucket/runs --name my-run   # on Ray Train
"""

import argparse

import ray.train.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

from ray_ckpt_bridge import Checkpointer, prepare_run


def train(options):
    """Runs on every worker, and again from the top after every failure."""
    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    loader = DataLoader(data, batch_size=16, shuffle=True)
    if options.storage_path:
        model, loader = ray.train.torch.prepare_model(model), ray.train.torch.prepare_data_loader(loader)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with Checkpointer(options.output_dir, {"model": model, "optimizer": optimizer}, save_every="15min") as checkpoints:
        step = checkpoints.resume()
        for epoch in checkpoints.epochs(options.epochs):
            for features, targets in checkpoints.batches(loader):
                loss = torch.nn.functional.mse_loss(model(features), targets)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if checkpoints.due(step) or step % len(loader) == 0:
                    checkpoints.save(step, {"loss": loss.item(), "epoch": epoch})
    print(f"Finished at step {step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--storage-path", help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", default="plain-loop", help="the run's name: keep it to resume")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--output-dir", default="output", help="a folder on each node's own disk")
    options = parser.parse_args()
    if options.storage_path:
        failures = ray.train.FailureConfig(max_failures=10)
        run = ray.train.RunConfig(name=options.name, storage_path=options.storage_path, failure_config=failures)
        scaling = ray.train.ScalingConfig(num_workers=options.workers)
        ray.train.torch.TorchTrainer(lambda: train(options), scaling_config=scaling, run_config=prepare_run(run)).fit()
    else:
        train(options)
