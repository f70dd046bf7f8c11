"""Every way of training is killed, resumed on empty disks, and compared bit for bit with a plain Trainer's run."""

import pytest
import torch
import transformers

from harness.jobs import recipes
from harness.jobs.cues import digest, note, rank, whole_state, wipe
from harness.jobs.recipes import build, fsdp, gpt2, lora, zero
from harness.jobs.worker import crash_at, note_uninterrupted, train
from ray_ckpt_bridge import export, restore
from tests.needs import some_on_ray


def sft():
    import datasets
    from trl import SFTConfig, SFTTrainer

    data = datasets.Dataset.from_dict({"text": recipes.sentences()})
    args = recipes.arguments(SFTConfig, bf16=False)
    return SFTTrainer(gpt2(), args, train_dataset=data, processing_class=recipes.tokenizer())


def dpo():
    import datasets
    from trl import DPOConfig, DPOTrainer

    columns = {name: recipes.sentences(seed) for seed, name in enumerate(["prompt", "chosen", "rejected"])}
    args = recipes.arguments(DPOConfig, bf16=False)
    data = datasets.Dataset.from_dict(columns)
    return DPOTrainer(gpt2(), gpt2(), args, train_dataset=data, processing_class=recipes.tokenizer())


def seq2seq():
    transformers.set_seed(0)
    config = transformers.T5Config(
        vocab_size=64, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    args = recipes.arguments(transformers.Seq2SeqTrainingArguments)
    return transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config), args, train_dataset=recipes.rows()
    )


def in_shards():
    model = gpt2()
    save = model.save_pretrained
    model.save_pretrained = lambda *args, **options: save(*args, **options, max_shard_size="10KB")
    return build(model)


def mixture(family):
    """These store their experts under other names and shapes than they hold them in."""
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 16}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    experts = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **experts)
    return build(transformers.AutoModelForCausalLM.from_config(config))


def private():
    from opacus import GradSampleModule

    class Private(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).loss

    model = lora()
    model.train()
    return build(GradSampleModule(model, strict=False), kind=Private, remove_unused_columns=False)


DDP, FSDP1, FSDP2, ENGINE = "DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"
LAYOUTS = {
    # name: (the Trainer, the wrapper that must be in use, the layout, a file that must be stored)
    "fsdp1-full": (lambda: build(**fsdp(1, "FULL_STATE_DICT")), FSDP1, "fsdp-full", "optimizer.bin"),
    "fsdp1-sharded": (
        lambda: build(**fsdp(1, "SHARDED_STATE_DICT")),
        FSDP1,
        "fsdp-sharded",
        "optimizer_0/__1_0.distcp",
    ),
    "fsdp2-full": (lambda: build(**fsdp(2, "FULL_STATE_DICT")), FSDP2, "fsdp-full", "pytorch_model_fsdp.bin"),
    "fsdp2-sharded": (lambda: build(**fsdp(2, "SHARDED_STATE_DICT")), FSDP2, "fsdp-sharded", "optimizer_0/.metadata"),
    "zero1": (lambda: build(**zero(1)), ENGINE, "zero1", "latest"),
    "zero2": (lambda: build(**zero(2)), ENGINE, "zero2", "global_step8/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    "zero3": (lambda: build(**zero(3)), ENGINE, "zero3", "global_step8/zero_pp_rank_1_mp_rank_00_model_states.pt"),
    "lora": (lambda: build(lora()), DDP, "ddp", "adapter_model.safetensors"),
    "adapters": (lambda: build(lora(adapters=("default", "other"))), DDP, "ddp", "other/adapter_model.safetensors"),
    "sft": (sft, DDP, "ddp", "tokenizer.json"),
    "dpo": (dpo, DDP, "ddp", "tokenizer.json"),
    "seq2seq": (seq2seq, DDP, "ddp", "model.safetensors"),
    "weight-shards": (in_shards, DDP, "ddp", "model.safetensors.index.json"),
    "mixtral": (lambda: mixture("mixtral"), DDP, "ddp", "model.safetensors"),
    "qwen3-moe": (lambda: mixture("qwen3_moe"), DDP, "ddp", "model.safetensors"),
}


@pytest.mark.parametrize("name", some_on_ray(LAYOUTS, "fsdp2-sharded"))
def test_a_killed_job_resumes_exactly(job, proxy, name):
    make, wrapper, layout, stored = LAYOUTS[name]
    has_plain_weights = layout not in ("zero3", "fsdp-sharded")

    def work():
        note_uninterrupted(make)
        wipe()
        trainer = train(make(), crash_at(9, committed=8, recorded=True))
        final = whole_state(trainer.model)
        if not has_plain_weights and rank() == 0:
            torch.save(final, job_folder / "final.pt")

    job_folder = job.folder
    done = job.run(work, max_failures=1)

    assert done.steps == [*range(1, 10), *range(9, 13)]
    assert wrapper in done.notes("wrapper")[0]
    assert done.weights == done.expected
    assert job.store.get(8).contents.layout == layout
    assert stored in job.files(8)
    assert done.lines("WARNING") == []
    assert done.lines("Step 9 repeated exactly")
    if layout.startswith("zero"):
        assert len(proxy.requests("GET", "zero_pp_rank_1_mp_rank_00_optim_states.pt")) == 1
    if not has_plain_weights:
        merged = transformers.AutoModelForCausalLM.from_pretrained(
            restore(job.uri, job.folder / "w", weights_only=True)
        )
        final = torch.load(job.folder / "final.pt", map_location="cpu")
        torch.testing.assert_close(dict(merged.named_parameters()), final, rtol=0, atol=0)


@pytest.mark.parametrize("make", [lambda: build(recipes.Wrapper(gpt2())), private], ids=["plain", "opacus"])
def test_a_wrapped_model_with_tied_weights_saves_and_resumes_still_tied(job, make):
    def work():
        def unsaved():
            trainer = make()
            trainer.args.save_strategy = "no"  # a plain Trainer cannot save it
            return trainer

        note_uninterrupted(unsaved)
        wipe()
        model = train(make(), crash_at(5, committed=4)).model
        [language_model] = [module for module in model.modules() if isinstance(module, transformers.GPT2LMHeadModel)]
        note("tied", language_model.lm_head.weight is language_model.transformer.wte.weight)

    done = job.run(work, max_failures=1)

    assert done.steps == [*range(1, 6), *range(5, 13)]
    assert done.weights == done.expected
    assert done.notes("tied") == [True, True]


def test_weights_alone_are_stored_and_a_restart_names_the_remedy(job):
    failed = job.fail(lambda: train(build(save_only_model=True), crash_at(6, committed=4)), max_failures=1)

    assert "Set save_only_model=False" in failed.error
    assert failed.steps == [1, 2, 3, 4, 5, 6]
    assert not job.store.latest().contents.resumable
    assert "model.safetensors" in job.files(4)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_all_ranks_load_shards_at_once_under_zero3(job, proxy, jobs, suffix):

    def publish():
        if rank() == 0:
            recipes.save_in_shards(gpt2(), "model", suffix)
        export("model")
        note("expected", digest(gpt2()))

    def load():
        args = recipes.arguments(**zero(3))  # which turns ZeRO-3 loading on for as long as it lives
        model = transformers.AutoModelForCausalLM.from_pretrained(restore(uri, export="model"))
        note("stage", args.hf_deepspeed_config.is_zero3())
        note("partitioned", all(hasattr(weight, "ds_id") for weight in model.parameters()))
        note("weights", digest(model))

    expected = job.run(publish, workers=1).expected
    uri = job.s3.uri(f"{job.prefix}/run", proxy.port)
    done = jobs().run(load, workers=4, per_node=2)

    assert done.notes("partitioned") == done.notes("stage") == [True] * 4
    assert done.weights == expected
    assert len(proxy.requests("GET", "-00001-of-")) == 2
