"""Evaluate each checkpoint of a run as it is saved, on a machine of its own, with no cluster. It ends with the run.

python evaluate_each.py s3://my-bucket/runs/my-run --results scores.jsonl

Start it once the job has started. Started again, it skips the checkpoints that are in the results.
"""

import argparse
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_ckpt_bridge import CheckpointNotFoundError, CheckpointStore, DamagedCheckpointError, restore


def evaluate(folder):
    """The loss on a few lines of Python's language reference. A model with no tokenizer reads bytes."""
    model, text = AutoModelForCausalLM.from_pretrained(folder).eval(), topics["assert"]
    if Path(folder, "tokenizer_config.json").exists():
        tokens = AutoTokenizer.from_pretrained(folder)(text).input_ids
    else:
        tokens = [byte % model.config.vocab_size for byte in text.encode()]
    row = torch.tensor([tokens[: min(256, model.config.max_position_embeddings)]])
    with torch.no_grad():
        return model(input_ids=row, labels=row).loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="<storage path>/<run name>")
    parser.add_argument("--results", type=Path, default=Path("scores.jsonl"))
    options = parser.parse_args()

    options.results.touch()
    done = {json.loads(line)["checkpoint"] for line in options.results.read_text().splitlines()}
    store = CheckpointStore(options.run, timeout="15min")
    for checkpoint in store.follow():
        if checkpoint.folder in done:
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                restore(store, folder, step=checkpoint.step, stage=checkpoint.stage, weights_only=True)
            except (CheckpointNotFoundError, DamagedCheckpointError) as error:  # num_to_keep may have been quicker
                print(f"Skipping step {checkpoint.step}: {error}")
                continue
            score = {"checkpoint": checkpoint.folder, "step": checkpoint.step, "loss": evaluate(folder)}
        with options.results.open("a") as results:
            print(json.dumps(score), file=results)
        print(f"Step {checkpoint.step}: loss {score['loss']:.3f}")
