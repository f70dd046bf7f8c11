"""SFT, then DPO on the merged model, in one run. After any failure it resumes in the stage that it had reached.

python sft_then_dpo.py --storage-path s3://my-bucket/runs --name my-run --workers 2

Needs `trl` and `peft`. Afterwards, `restore(run, export="dpo")` gives the DPO adapter with its base, on any machine.
"""

import argparse
from pydoc_data.topics import topics

import ray.train
import transformers
from datasets import Dataset
from peft import LoraConfig
from ray.train.torch import TorchTrainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from ray_ckpt_bridge import RayTrainReportCallback, export, prepare_run, prepare_trainer, restore


def data():
    """Lines of Python's language reference, and a preference for their words in the right order."""
    lines = [line.split() for line in "\n".join(topics.values()).splitlines()]
    lines = [words for words in lines if len(words) >= 10][:512]
    pairs = [(" ".join(words[:4]) + "\n", " ".join(words[4:]), " ".join(words[:3:-1])) for words in lines]
    texts = Dataset.from_list([{"text": " ".join(words)} for words in lines])
    return texts, Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in pairs])


def run_stage(kind, model, tokenizer, arguments, dataset):
    transformers.set_seed(arguments.seed)  # a stage must begin alike whether the one before trained or was resumed
    adapter = LoraConfig(task_type="CAUSAL_LM", r=8)
    trainer = kind(model, args=arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter)
    trainer.add_callback(RayTrainReportCallback())
    prepare_trainer(trainer).train()  # a stage that has ended loads its last checkpoint and takes no step
    return trainer


def train(options):
    """Runs on every worker, and again from the top after every failure."""
    settings = {
        "max_steps": options.steps,
        "save_steps": options.save_steps,
        "per_device_train_batch_size": 2,
        "max_length": 96,
        "use_cpu": not options.gpu,
        "bf16": options.gpu,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    texts, pairs = data()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    sft = run_stage(SFTTrainer, model, tokenizer, SFTConfig(f"{options.output_dir}/sft", **settings), texts)
    if ray.train.get_context().get_world_rank() == 0:
        sft.model.merge_and_unload().save_pretrained(f"{options.output_dir}/merged")
        tokenizer.save_pretrained(f"{options.output_dir}/merged")
    export(f"{options.output_dir}/merged", "merged")

    model = transformers.AutoModelForCausalLM.from_pretrained(restore(export="merged"))
    dpo = run_stage(DPOTrainer, model, tokenizer, DPOConfig(f"{options.output_dir}/dpo", **settings), pairs)
    dpo.save_model(f"{options.output_dir}/adapter")
    export(f"{options.output_dir}/adapter", "dpo")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage-path", required=True, help="an s3:// URI, or a folder that all nodes share")
    parser.add_argument("--name", required=True, help="the run's name: keep it to resume, change it to start over")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model on the Hub, or a shared folder")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus-per-worker", type=float, default=1)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--steps", type=int, default=100, help="of each stage")
    parser.add_argument("--save-steps", type=int, default=25)
    parser.add_argument("--output-dir", default="output", help="a folder on each node's own disk")
    options = parser.parse_args()

    run = ray.train.RunConfig(
        name=options.name,
        storage_path=options.storage_path,
        failure_config=ray.train.FailureConfig(max_failures=3),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    )
    resources = {"CPU": options.cpus_per_worker, "GPU": int(options.gpu)}
    scaling = ray.train.ScalingConfig(num_workers=options.workers, use_gpu=options.gpu, resources_per_worker=resources)
    result = TorchTrainer(lambda: train(options), scaling_config=scaling, run_config=prepare_run(run)).fit()
    print(f"Finished: {result.checkpoint.path}")
