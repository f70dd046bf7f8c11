"""Tiny Trainers that change more in training than the Trainer saves. `RECIPES` builds each with its callbacks."""

import contextlib
import copy
import enum
import random
import time
from collections import Counter, deque
from functools import partial

import numpy
import torch
from transformers import Trainer, TrainerCallback

from harness.device import DEVICE
from harness.jobs import recipes
from harness.jobs.recipes import build, gpt2


def dpo(sync_ref_model=True, **changes):
    import datasets
    from trl import DPOConfig, DPOTrainer

    columns = {name: recipes.sentences(seed) for seed, name in enumerate(["prompt", "chosen", "rejected"])}
    args = recipes.arguments(DPOConfig, bf16=False, sync_ref_model=sync_ref_model, ref_model_sync_steps=2, **changes)
    data = datasets.Dataset.from_dict(columns)
    return DPOTrainer(gpt2(), gpt2(), args, train_dataset=data, processing_class=recipes.tokenizer())


def grpo(**changes):
    """One batch of completions serves four steps, so most saves fall within one."""
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **kwargs):
        return [float(sum(ids) % 7) for ids in completion_ids]

    settings = {"gradient_accumulation_steps": 1, "steps_per_generation": 2, "num_iterations": 2, "save_steps": 3}
    sizes = {"num_generations": 2, "max_completion_length": 4, "bf16": False}
    args = recipes.arguments(GRPOConfig, **{**settings, **sizes, **changes})
    data = datasets.Dataset.from_dict({"prompt": recipes.sentences()[:4]})
    return GRPOTrainer(gpt2(), reward, args, train_dataset=data, processing_class=recipes.tokenizer())


def with_callback(kind, **changes):
    return build(extras={"callbacks": [kind()]}, **changes)


class MovingAverage(TrainerCallback):
    """Ends training with the average in the model."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.average = torch.optim.swa_utils.AveragedModel(model)

    def on_step_end(self, args, state, control, model, **kwargs):
        self.average.update_parameters(model)

    def on_train_end(self, args, state, control, model, **kwargs):
        model.load_state_dict(self.average.module.state_dict())


class LateAverage(TrainerCallback):
    """Makes a copy of the model at step 2, and begins with views of the weights that it later replaces."""

    twin = None

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.shadow = {name: weight.detach() for name, weight in model.named_parameters()}

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        if self.twin is None and state.global_step >= 2:
            self.twin = copy.deepcopy(model)
        for name, weight in model.named_parameters():
            self.shadow[name] = 0.5 * self.shadow[name] + 0.5 * weight
            weight.lerp_(self.shadow[name], 0.1)
            weight.lerp_(self.twin.get_parameter(name) if self.twin else weight, 0.1)


class Anchor(TrainerCallback):
    """Pulls towards the first weights. A resume's on_train_begin sees other ones."""

    def __init__(self):
        self.anchor = gpt2().to(DEVICE)

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.anchor.load_state_dict(model.state_dict())

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        for weight, first in zip(model.parameters(), self.anchor.parameters(), strict=True):
            weight.lerp_(first, 0.1)


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Meter:
    def __init__(self, total):
        self.total = total


class Assorted(TrainerCallback):
    """Every kind of plain state, each of which moves the weights; and a timer and a hook, which must not come back."""

    def __init__(self):
        self.generators = [random.Random(1), numpy.random.default_rng(2), torch.Generator().manual_seed(3)]
        self.recent, self.seen, self.counts, self.array = deque(maxlen=3), set(), Counter(), numpy.zeros(2)
        self.phase, self.begun, self.ended, self.saves, self.pair = Phase.EARLY, 0, 0, 0, (0, torch.zeros(1))
        self.meter = self.noise = self.started = self.handle = None
        self.is_hooked = False
        self.born = time.time()

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.begun += 1

    def on_epoch_end(self, args, state, control, **kwargs):
        self.ended += 1

    def on_save(self, args, state, control, **kwargs):
        self.saves += 1

    def on_step_begin(self, args, state, control, model, **kwargs):
        if not self.is_hooked:
            self.is_hooked, self.started = True, time.time()
            self.handle = model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: output * 1.5)
        assert self.started >= self.born

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        first, second, third = self.generators
        self.meter, self.noise = self.meter or Meter(numpy.float32(0)), self.noise or random.Random(4)
        self.meter.total += numpy.float32(self.noise.random())
        self.recent.append(first.random())
        self.seen.add(state.global_step)
        self.counts[state.global_step % 2] += 1
        self.array += second.random(2)
        self.pair = (self.pair[0] + 1, self.pair[1] + torch.rand(1, generator=third))
        if state.global_step == 2:
            self.phase = Phase.LATE
        numbers = [self.meter.total, *self.recent, *self.seen, self.counts[1], *self.array, *self.pair]
        total = sum(map(float, [*numbers, self.phase.value, self.begun, self.ended, self.saves]))
        model.transformer.ln_f.bias[0] += total / 1000


class LearnedLoss(torch.nn.Module):
    """Has a running mean, and a weight with an optimizer of its own."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones((), device=DEVICE))
        self.register_buffer("mean", torch.zeros(recipes.VOCABULARY, device=DEVICE))
        self.optimizer = torch.optim.Adam([self.scale], lr=0.1)

    def forward(self, outputs, labels, num_items_in_batch=None):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.mean.lerp_(outputs.logits.detach().mean((0, 1)), 0.5)  # from this rank's own batch
        logits = (outputs.logits - self.mean) * self.scale.clone()
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class LateOptimizer(TrainerCallback):
    """From step 2, a second optimizer pulls one of the model's weights towards zero."""

    optimizer = None

    def on_step_end(self, args, state, control, model, **kwargs):
        bias = model.transformer.ln_f.bias
        if state.global_step >= 2:
            self.optimizer = self.optimizer or torch.optim.Adam([bias], lr=0.01)
            bias.grad = bias.detach().clone()
            self.optimizer.step()
            bias.grad = None


class Projector:
    def __init__(self, shape):
        self.mask = torch.rand(shape, device=DEVICE) > 0.3


class Projecting(torch.optim.SGD):
    """Keeps a plain object in its state, as GaLore does."""

    def step(self, closure=None):
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            if "projector" not in self.state[weight]:
                self.state[weight]["projector"] = Projector(weight.shape)
            weight.grad *= self.state[weight]["projector"].mask
        super().step(closure)


def projected(**changes):
    """Its schedule puts NumPy's numbers into the optimizer too."""
    model = gpt2()
    optimizer = Projecting(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 20))
    return build(model, extras={"optimizers": (optimizer, schedule)}, **changes)


def adapted(config, adapter_name="default", kind=Trainer, **changes):
    from peft import get_peft_model

    return build(get_peft_model(gpt2(), config, adapter_name), kind=kind, **changes)


def p_tuning(**changes):
    from peft import PromptEncoderConfig

    return adapted(PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8), **changes)


def adalora(**changes):
    from peft import AdaLoraConfig

    class Allocating(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.base_model.update_and_allocate(state.global_step)

    ranks = {
        "init_r": 4,
        "target_r": 2,
        "tinit": 1,
        "tfinal": 2,
        "deltaT": 1,
        "total_step": changes.get("max_steps", 12),
    }
    config = AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, **ranks)
    return adapted(config, extras={"callbacks": [Allocating()]}, **changes)


class Merging(TrainerCallback):
    """Once, as ReLoRA does often: moves the adapter into the frozen weights, and switches to another."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            for layer in (layer for layer in model.modules() if hasattr(layer, "lora_B")):
                layer.base_layer.weight.data += layer.get_delta_weight("first")
            model.base_model.set_adapter("second")


def merged_lora(**changes):
    return build(recipes.lora(adapters=("first", "second")), extras={"callbacks": [Merging()]}, **changes)


class Drifting(TrainerCallback):
    """Changes frozen weights at these steps, through whatever shards hold them."""

    def __init__(self, steps=(2,)):
        self.steps = steps

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in self.steps:
            with writable(model):
                for name, weight in model.named_parameters():
                    if ".mlp.c_fc." in name or name.endswith(("ln_f.bias", "wpe.weight")):
                        weight.mul_(1.5).add_(0.01)


def writable(model):
    if type(model).__name__ == "FullyShardedDataParallel":
        return type(model).summon_full_params(model)
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        import deepspeed

        return deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0)
    return contextlib.nullcontext()


def drifting_base(**changes):
    return build(recipes.lora(), extras={"callbacks": [Drifting()]}, **changes)


class Switching(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.base_model.set_adapter("second")


def switched_lora(**changes):
    return build(recipes.lora(adapters=("first", "second")), extras={"callbacks": [Switching()]}, **changes)


def lora_with_norms(**changes):
    """Trains weights that the adapter does not name."""
    model = recipes.lora(adapters=("mine",))
    model.base_model.model.transformer.ln_f.requires_grad_()
    return build(model, **changes)


RECIPES = {
    "synced-reference": dpo,
    "grpo": grpo,
    "adafactor-bf16": lambda **changes: build(gpt2().bfloat16(), optim="adafactor", **changes),
    "moving-average": partial(with_callback, MovingAverage),
    "p-tuning": p_tuning,
    "adalora": adalora,
    "projector": projected,
    "late-average": partial(with_callback, LateAverage),
    "anchor": partial(with_callback, Anchor),
    "assorted": partial(with_callback, Assorted),
    "learned-loss": lambda **changes: build(extras={"compute_loss_func": LearnedLoss()}, **changes),
    "merged-lora": merged_lora,
    "lora-with-norms": lora_with_norms,
}
