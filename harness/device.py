"""Where the test jobs train: on the CPU, or with TEST_DEVICE=gpu on the first visible GPU, which all ranks share."""

import os

ON_GPU = os.environ.get("TEST_DEVICE") == "gpu"
ACCELERATOR, DEVICE = ("cuda", "cuda:0") if ON_GPU else ("cpu", "cpu")
# NCCL refuses two ranks on one card. As NCCL's does, this group takes no CPU tensor.
BACKEND = "cuda:gloo" if ON_GPU else "gloo"

ENV = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": ACCELERATOR}
if ON_GPU:
    ENV |= {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TORCHINDUCTOR_DETERMINISTIC": "1",  # or it picks kernels by timing them
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for a GPU starts CUDA, which does not survive a fork
        "ACCELERATE_BYPASS_DEVICE_MAP": "true",  # or a node's second rank asks for a second card
    }
