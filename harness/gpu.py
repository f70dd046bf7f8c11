"""`make gpu-test`: kill and resume a job on one GPU in each precision and wrapper, and time the pause of a save.

It runs in the current environment, and needs no root, network or S3 server. With `--device cpu` it runs the same
cases on the CPU.
"""

import argparse
import os
import sys
import time
from importlib.util import find_spec

# What every case needs, by the name that is imported.
LIBRARIES = ("torch", "transformers", "accelerate", "ray", "boto3", "pyarrow", "xxhash", "zlib_ng", "psutil")


def refuse(missing):
    sys.exit(
        f"This test needs {', '.join(missing)}, which {sys.executable} lacks, and it installs nothing. Add what is "
        "missing, or name another environment: make gpu-test PYTHON=/path/to/python"
    )


def find_card():
    """The name of the first visible GPU."""
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} in {sys.executable} sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or run the cases on the CPU: make gpu-test DEVICE=cpu"
        )
    return torch.cuda.get_device_name(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=lambda text: text.strip().lower(), choices=["gpu", "cpu"], default="gpu")
    on_gpu, began = parser.parse_args().device == "gpu", time.monotonic()
    os.environ["TEST_DEVICE"] = "gpu" if on_gpu else "cpu"
    if missing := [name for name in LIBRARIES if not find_spec(name)]:
        refuse(missing)
    device = find_card() if on_gpu else "the CPU"

    try:
        from harness import gpu_cases
    except ModuleNotFoundError as error:  # one that those libraries need in turn
        refuse([error.name or str(error)])
    from ray_ckpt_bridge.store.installed import installed_versions

    print(f"On {device}, with", ", ".join(map(" ".join, installed_versions().items())), flush=True)
    failed = gpu_cases.run_all(on_gpu)
    outcome = f"on {device}, in {time.monotonic() - began:.0f} s"
    if failed:
        sys.exit(f"FAILED {outcome}: {', '.join(failed)}")
    print(f"All cases passed {outcome}.")


if __name__ == "__main__":
    main()
