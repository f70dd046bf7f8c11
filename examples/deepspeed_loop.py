"""DeepSpeed's usual loop on Ray Train. Each of the six lines that differ from it says what stood there.

python deepspeed_loop.py --storage-path s3://my-bucket/runs --name my-run
"""

import argparse

import ray.train.torch
import torch
from torch.utils.data import TensorDataset

from ray_ckpt_bridge import Checkpointer  # was: nothing

CONFIG = {
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000},
}


def train(options):
    """Runs on every worker, and again from the top after every failure."""
    import deepspeed

    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    weights = model.parameters()
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=weights, training_data=data, config=CONFIG
    )

    (checkpoints := Checkpointer("output", {"engine": engine})).resume()  # was: engine.load_checkpoint("output")
    for _ in checkpoints.epochs(options.epochs):  # was: range(options.epochs)
        for features, targets in checkpoints.batches(loader):  # was: loader
            engine.backward(torch.nn.functional.mse_loss(engine(features.to(engine.device)), targets.to(engine.device)))
            engine.step()
            if checkpoints.due() or engine.global_steps % 16 == 0:  # was: if engine.global_steps % 16 == 0
                checkpoints.save(engine.global_steps)  # was: engine.save_checkpoint("output")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--storage-path", required=True, help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", default="deepspeed-loop", help="the run's name: keep it to resume")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    failures = ray.train.FailureConfig(max_failures=10)
    run = ray.train.RunConfig(name=options.name, storage_path=options.storage_path, failure_config=failures)
    scaling = ray.train.ScalingConfig(num_workers=options.workers, use_gpu=options.gpu)
    ray.train.torch.TorchTrainer(lambda: train(options), scaling_config=scaling, run_config=run).fit()
