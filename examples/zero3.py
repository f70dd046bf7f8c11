"""finetune.py under DeepSpeed ZeRO-3. On a resume, each node downloads only its own ranks' shards."""

import finetune

CONFIG = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}

if __name__ == "__main__":
    finetune.main(settings=lambda options: {"deepspeed": CONFIG, "ddp_backend": "nccl" if options.gpu else "gloo"})
