"""Load a run's newest weights, with no cluster running.

python load_model.py s3://my-bucket/runs/my-run
"""

import argparse

from transformers import AutoModelForCausalLM

from ray_ckpt_bridge import restore

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="<storage path>/<run name>")
    parser.add_argument("--export", help="the name of an export, such as 'model', in place of the newest checkpoint")
    options = parser.parse_args()
    folder = restore(options.run, export=options.export, weights_only=True)
    if folder is None:
        parser.error("that run has no checkpoint yet")
    model = AutoModelForCausalLM.from_pretrained(folder)
    print(f"Loaded {type(model).__name__} with {model.num_parameters():,} weights from {folder}")
