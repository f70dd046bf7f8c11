"""Fine-tune a causal language model on Ray Train. Run the same command again after any failure, and it resumes.

python finetune.py --storage-path s3://my-bucket/runs --name my-run --workers 2
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import ray.train
import torch
import transformers
from ray.train.torch import TorchTrainer

from ray_ckpt_bridge import RayTrainReportCallback, export, prepare_run, prepare_trainer

LENGTH = 64


def load(name, text):
    """The model, its tokenizer, and the text as tokens."""
    if name == "tiny":  # needs no download
        sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config), None, list(text.encode())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer, tokenizer(text, verbose=False).input_ids


def train(options, text, adapt, settings):
    """Runs on every worker, and again from the top after every failure."""
    arguments = transformers.TrainingArguments(
        output_dir=options.output_dir,
        max_steps=options.steps,
        save_steps=options.save_steps,
        logging_steps=options.logging_steps or options.save_steps,
        per_device_train_batch_size=2,
        use_cpu=not options.gpu,
        disable_tqdm=True,
        report_to=[],
        **{"gradient_accumulation_steps": 2, **settings(options)},
    )
    transformers.set_seed(arguments.seed)
    model, tokenizer, tokens = load(options.model, text)
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    collate = transformers.default_data_collator  # the rows need no padding, and many tokenizers cannot pad
    trainer = transformers.Trainer(adapt(model), arguments, collate, dataset, processing_class=tokenizer)

    trainer.add_callback(RayTrainReportCallback(save_every=options.save_every, snapshot_every=options.snapshot_every))
    trainer = prepare_trainer(trainer)
    trainer.train()

    if not trainer.is_fsdp_enabled:  # under sharded FSDP, restore(run, weights_only=True) merges the last checkpoint
        trainer.save_model(f"{options.output_dir}/final")
        export(f"{options.output_dir}/final")


def workers(text):
    least, dash, most = text.partition("-")
    return (int(least), int(most)) if dash else int(least)


def parse():
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--storage-path", required=True, help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", required=True, help="the run's name: keep it to resume, change it to start over")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model on the Hub, or 'tiny'")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    parser.add_argument("--workers", type=workers, default=2, help="a number, or a range such as 1-4")
    parser.add_argument("--resize-seconds", type=float, default=60, help="how often a range is looked at again")
    parser.add_argument("--cpus-per-worker", type=float, default=1)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-steps", type=int, default=50)
    parser.add_argument("--save-every", help="also save by the clock, such as 15min")
    parser.add_argument("--snapshot-every", default="auto", help="such as 30s (default: what costs 1%% of the time)")
    parser.add_argument("--logging-steps", type=int, help="(default: --save-steps)")
    parser.add_argument("--output-dir", default="output", help="a folder on each node's own disk")
    return parser, parser.parse_args()


def main(adapt=lambda model: model, settings=lambda options: {}):
    """`adapt` may wrap the model, and `settings` add training arguments."""
    parser, options = parse()
    try:
        text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"--text must be a UTF-8 text file: {error}")
    if "\0" in text or len(text.split()) < LENGTH:
        parser.error(f"--text must be a UTF-8 text file of at least {LENGTH} words")

    run = ray.train.RunConfig(
        name=options.name,
        storage_path=options.storage_path,
        failure_config=ray.train.FailureConfig(max_failures=10),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
    )
    resources = {"CPU": options.cpus_per_worker, "GPU": int(options.gpu)}
    elastic = {"elastic_resize_monitor_interval_s": options.resize_seconds} if type(options.workers) is tuple else {}
    scaling = ray.train.ScalingConfig(
        num_workers=options.workers, use_gpu=options.gpu, resources_per_worker=resources, **elastic
    )
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so that workers need no copy of this file
    trainer = TorchTrainer(
        lambda: train(options, text, adapt, settings), scaling_config=scaling, run_config=prepare_run(run)
    )
    print(f"Finished: {trainer.fit().checkpoint.path}")


if __name__ == "__main__":
    main()
