"""Try several learning rates with Ray Tune. Each trial is a run of its own, which resumes when the sweep is run again.

python tune.py --storage-path s3://my-bucket/runs --name my-sweep
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import ray.train
import ray.tune
import torch
import transformers
from ray.train.torch import TorchTrainer

from ray_ckpt_bridge import CheckpointStore, RayTrainReportCallback, prepare_run, prepare_trainer, restore

LENGTH = 64


def train(config):
    transformers.set_seed(0)
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    text = "\n".join(topics.values()).encode()[: 1024 * LENGTH]
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(list(text)).view(-1, LENGTH)]
    arguments = transformers.TrainingArguments(
        output_dir=f"output/{ray.train.get_context().get_experiment_name()}",  # trials may share a node
        learning_rate=config["rate"],
        max_steps=config["steps"],
        save_steps=0.5,
        eval_strategy="steps",
        eval_steps=0.5,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows[16:], eval_dataset=rows[:16])
    trainer.add_callback(RayTrainReportCallback())
    prepare_trainer(trainer).train()


def trial(config, options):
    # Named for its settings, and not for Tune's trial id, which is new each time.
    run = ray.train.RunConfig(
        name=f"{options.name}-rate-{config['rate']}",
        storage_path=options.storage_path,
        failure_config=ray.train.FailureConfig(max_failures=3),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
    )
    scaling = ray.train.ScalingConfig(num_workers=options.workers)
    result = TorchTrainer(train, train_loop_config=config, scaling_config=scaling, run_config=prepare_run(run)).fit()
    ray.tune.report({"eval_loss": result.metrics["eval_loss"], "run": run.name})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage-path", required=True, help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", required=True, help="how the names of the trials' runs begin")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 1e-3, 1e-2])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1, help="of each trial")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:  # Tune's own records: the runs hold all that a second sweep needs
        results = ray.tune.Tuner(
            ray.tune.with_resources(lambda config: trial(config, options), {"CPU": 0.1}),
            param_space={"rate": ray.tune.grid_search(options.rates), "steps": options.steps},
            tune_config=ray.tune.TuneConfig(metric="eval_loss", mode="min", max_concurrent_trials=2),
            run_config=ray.tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        best = results.get_best_result().metrics

    store = CheckpointStore(f"{options.storage_path.rstrip('/')}/{best['run']}")
    kept = store.keep(store.latest())
    print(f"Best: {best['run']}, with eval_loss {best['eval_loss']:.3f}, kept as {kept.uri}")
    print(f"Its weights: {restore(store, kept=kept.kept, weights_only=True)}")
