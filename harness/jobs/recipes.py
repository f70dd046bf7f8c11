"""Tiny but real Trainers: dropout on, gradient accumulation, and two epochs of six steps on two workers."""

import contextlib
import inspect
import json
import os

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from harness.device import ON_GPU

VOCABULARY, LENGTH = 64, 8


def rows(count=48, seed=0):
    ids = torch.randint(3, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def gpt2(width=16, layers=1, dropout=0.1):
    transformers.set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": width, "n_layer": layers, "n_head": 2}
    sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, use_cache=False))
    if torch.__version__ < "2":  # its gloo cannot broadcast the boolean masks
        model._ddp_params_and_buffers_to_ignore = [name for name, _ in model.named_buffers()]
    return model


def arguments(kind=TrainingArguments, **changes):
    settings = {
        "output_dir": "out",
        "max_steps": 12,
        "save_steps": 4,
        "logging_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "optim": "adamw_torch",
        "use_cpu": not ON_GPU,
        "report_to": [],
        "disable_tqdm": True,
        **changes,
    }
    known = inspect.signature(kind).parameters
    if "pad_to_multiple_of" in known:  # on some GPUs TRL would pad past the model's positions
        settings.setdefault("pad_to_multiple_of", None)
    if "eval_strategy" in settings and "eval_strategy" not in known:
        settings["evaluation_strategy"] = settings.pop("eval_strategy")
    if "use_cpu" not in known:
        settings.update(no_cuda=settings.pop("use_cpu"), xpu_backend="gloo", local_rank=int(os.environ["LOCAL_RANK"]))
    return kind(**settings)


def build(model=None, data=None, kind=Trainer, extras=None, **changes):
    args = arguments(**changes)
    return kind(
        model=gpt2() if model is None else model,
        args=args,
        train_dataset=rows() if data is None else data,
        eval_dataset=rows(4, seed=1),
        **(extras or {}),
    )


def scored(scores, **changes):
    """A Trainer whose evaluation at each step gives `eval_score` from a table; lower is better."""

    class Scored(Trainer):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_score"] = scores.get(self.state.global_step, 9.0)
            return output

    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "score"}
    return build(kind=Scored, greater_is_better=False, **{**settings, **changes})


def allow_fsdp_on_cpus():
    """Accelerate would run DDP there without a word."""
    from accelerate import state
    from accelerate.utils import DistributedType
    from torch.distributed.fsdp import _optim_utils
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    original = state.AcceleratorState.__init__
    if original.__name__ == "as_fsdp":
        return

    def as_fsdp(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if kwargs.get("fsdp_plugin") and self.distributed_type in (DistributedType.MULTI_CPU, DistributedType.NO):
            self.distributed_type = state.PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = kwargs["fsdp_plugin"]
            if self.mixed_precision != "no":
                self.fsdp_plugin.set_mixed_precision(self.mixed_precision)

    state.AcceleratorState.__init__ = as_fsdp
    # Moving gathered weights "to the CPU" frees them when they are there already.
    FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
    # Nor does it copy gathered optimizer state out of the buffer that the next state is gathered into.
    unflatten = _optim_utils._unflatten_orig_param_states

    def unflatten_and_copy(info, states, name, *args, **kwargs):
        unflatten(info, states, name, *args, **kwargs)
        for each in states.values():
            if type(each.get(name)) is torch.Tensor:
                each[name] = each[name].clone()

    _optim_utils._unflatten_orig_param_states = unflatten_and_copy


def fsdp(version, state_dict_type, wrap=("GPT2Block",)):
    if not torch.cuda.is_available():
        allow_fsdp_on_cpus()
    config = {"version": version, "state_dict_type": state_dict_type, "transformer_layer_cls_to_wrap": list(wrap)}
    return {"fsdp": True, "fsdp_config": {**config, **({"sync_module_states": False} if version == 1 else {})}}


def zero(stage):
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    config = {
        "zero_optimization": {"stage": stage, **buckets, "stage3_param_persistence_threshold": 0},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    return {"deepspeed": config, "ddp_backend": "gloo"}


def in_fp16(**changes):
    """After two good steps its loss scale leaps out of fp16's range, so that every third step is skipped."""
    trainer = build(fp16=torch.cuda.is_available(), **changes)
    accelerator = trainer.accelerator
    if not torch.cuda.is_available():  # where Accelerate would train in fp32
        accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
        accelerator.scaler = torch.amp.GradScaler("cpu")
    leaping = {"scale": 2.0**12, "growth_interval": 2, "growth_factor": 2.0**16, "backoff_factor": 2.0**-16}
    accelerator.scaler.load_state_dict({**accelerator.scaler.state_dict(), **leaping})
    return trainer


def lora(model=None, adapters=("default",), **options):
    from peft import LoraConfig, get_peft_model

    def config():
        where = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
        return LoraConfig(**{"r": 2, "lora_dropout": 0.1, **where, **options})

    model = get_peft_model(gpt2() if model is None else model, config(), adapter_name=adapters[0])
    for name in adapters[1:]:
        model.add_adapter(name, config())
    model.base_model.set_adapter(list(adapters))
    return model


class Wrapper(torch.nn.Module):
    """A plain module around a model, which the Trainer saves as a bare state dict."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[BOS]", "[EOS]", *(f"w{number}" for number in range(3, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="[PAD]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", bos_token="[BOS]", eos_token="[EOS]"
    )


def sentences(seed=0):
    return [" ".join(f"w{number}" for number in row["input_ids"].tolist()) + " " for row in rows(seed=seed)]


def save_in_shards(model, folder, suffix):
    if suffix == "safetensors":
        model.save_pretrained(folder, max_shard_size="10KB")
        return
    model.config.save_pretrained(folder)
    state, places = model.state_dict(), {}
    for number in (1, 2):
        names, file = list(state)[number - 1 :: 2], f"pytorch_model-0000{number}-of-00002.bin"
        torch.save({name: state[name] for name in names}, f"{folder}/{file}")
        places.update(dict.fromkeys(names, file))
    with open(f"{folder}/pytorch_model.bin.index.json", "w") as index:
        json.dump({"metadata": {}, "weight_map": places}, index)
