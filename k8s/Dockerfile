# From the repository's root: docker build -f k8s/Dockerfile -t ray-ckpt-bridge:0.2.0 .
FROM python:3.11-slim

# torch.compile, Triton and DeepSpeed build code at run time. Before Ray 2.53, KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
# Ray's version must equal rayVersion in base/rayjob.yaml.
RUN pip install --no-cache-dir "ray[default,train]==2.61.0" "torch==2.13.0" "transformers==5.27.1" "accelerate==1.16.0"
# For the other examples.
RUN pip install --no-cache-dir "peft==0.22.0" "deepspeed==0.20.3" "torchdata==0.11.0" "trl==1.20.0" \
    "datasets==5.2.0" "lightning==2.6.6"

COPY pyproject.toml README.md /src/
COPY ray_ckpt_bridge /src/ray_ckpt_bridge
RUN pip install --no-cache-dir /src
COPY examples /app

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /app
