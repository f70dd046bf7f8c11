"""Ray's own Lightning recipe, with two imports swapped. Run the same command again after any failure, and it resumes.

python lightning_job.py --storage-path s3://my-bucket/runs --name my-run

Needs `pip install 'ray-ckpt-bridge[lightning]'`.
"""

import argparse
import os

import lightning.pytorch as pl
import ray.train.torch
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment
from torch.utils.data import DataLoader, TensorDataset

from ray_ckpt_bridge import prepare_run
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch):
        features, targets = batch
        loss = torch.nn.functional.mse_loss(self.layers(features), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def train(options):
    """Runs on every worker, and again from the top after every failure."""
    pl.seed_everything(0)
    inputs = torch.randn(512, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=16, shuffle=True)
    trainer = pl.Trainer(
        max_epochs=options.epochs,
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback(every_n_train_steps=10)],
        enable_checkpointing=False,
        default_root_dir=options.output_dir,
    )
    prepare_trainer(trainer).fit(Regressor(), loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--storage-path", required=True, help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", default="lightning", help="the run's name: keep it to resume")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--output-dir", default="output", help="a folder on each node's own disk")
    options = parser.parse_args()

    failures = ray.train.FailureConfig(max_failures=10)
    run = ray.train.RunConfig(name=options.name, storage_path=options.storage_path, failure_config=failures)
    scaling = ray.train.ScalingConfig(num_workers=options.workers)
    job = ray.train.torch.TorchTrainer(lambda: train(options), scaling_config=scaling, run_config=prepare_run(run))
    result = job.fit()
    with result.checkpoint.as_directory() as folder:
        model = Regressor.load_from_checkpoint(os.path.join(folder, "checkpoint.ckpt"))
    print(f"Loaded the model of step {result.metrics['step']}")
