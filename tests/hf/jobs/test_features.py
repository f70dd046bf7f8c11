"""What GPU users turn on, beyond the cases of `make gpu-test`: each resumes as a plain Trainer's run goes on."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.jobs.cues import digest, note, rank, whole_state, wipe
from harness.jobs.recipes import build, fsdp, gpt2, lora, scored, zero
from harness.jobs.worker import On, crash_at, note_uninterrupted, train, train_alone
from ray_ckpt_bridge import restore

COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}


def resumed_exactly(job, make, look, **settings):
    """Returns what `look` saw in each rank's Trainer at the end."""

    def unsaved():
        trainer = make()
        trainer.args.save_strategy = "no"  # a plain Trainer's save takes compiled FSDP1 apart
        return trainer

    def work():
        note_uninterrupted(unsaved)
        wipe()
        note("seen", look(train(make(), crash_at(9, committed=8))))

    done = job.run(work, max_failures=1, **settings)
    assert done.steps == [*range(1, 10), *range(9, 13)]
    assert done.weights == done.expected
    assert done.lines("WARNING") == []
    return done.notes("seen")


def dtypes(trainer):
    return sorted({str(weight.dtype) for weight in trainer.model.parameters()})


def test_a_bf16_adapter_stays_bf16_and_the_users_optimizer_goes_on_training_it(job):
    def make():
        model = lora().to(torch.bfloat16)
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
        return build(model, extras={"optimizers": (optimizer, None)})

    assert resumed_exactly(job, make, dtypes) == [["torch.bfloat16"]] * 2


def test_the_best_bf16_adapter_is_loaded_as_bf16(job):
    def work():
        trainer = scored({2: 1.0}, model=lora().to(torch.bfloat16), load_best_model_at_end=True, max_steps=4)
        note("dtypes", dtypes(train(trainer, On("save", 2, lambda _: note("expected", digest(trainer.model))))))

    done = job.run(work)

    assert done.weights == done.expected
    assert done.notes("dtypes") == [["torch.bfloat16"]] * 2


def test_gradient_checkpointing_draws_the_same_dropout_again(job):
    def make():
        trainer = build(gradient_checkpointing=True, bf16=True)
        trainer.passes = []
        first = trainer.model.transformer.h[0].mlp
        first.register_forward_pre_hook(lambda *_: trainer.passes.append(torch.is_autocast_enabled("cpu")))
        return trainer

    # Twelve steps of two batches, each computed twice. The list hangs on the Trainer, so it was resumed too.
    assert resumed_exactly(job, make, lambda trainer: trainer.passes) == [[True] * 48] * 2


def compiled_around(trainer):
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return type(trainer.model_wrapped._orig_mod).__name__


def test_three_compiled_ranks_sum_their_gradients_in_the_same_order(job):
    def make():
        return build(gpt2(width=64), ddp_find_unused_parameters=False, **COMPILED)

    assert resumed_exactly(job, make, compiled_around, workers=3, per_node=2) == ["DistributedDataParallel"] * 3


def trace_nothing():
    """Where only the wrapper of `torch.compile` matters, as tracing takes long."""
    torch._dynamo.config.disable = True


def compiled_fsdp(version, state_dict_type, **changes):
    return {"model": gpt2(), **fsdp(version, state_dict_type), **COMPILED, **changes}


def test_compiled_fsdp1_saves_whole_shards_and_gets_its_optimizer_back(job):
    def look(trainer):
        final = whole_state(trainer.model)
        torch.save(final, folder / f"final-{rank()}.pt")
        return compiled_around(trainer)

    folder = job.folder
    seen = resumed_exactly(job, lambda: build(**compiled_fsdp(1, "SHARDED_STATE_DICT")), look)

    assert seen == ["FullyShardedDataParallel"] * 2
    merged = AutoModelForCausalLM.from_pretrained(restore(job.uri, folder / "w", weights_only=True))
    torch.testing.assert_close(dict(merged.named_parameters()), torch.load(folder / "final-0.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_compiled_fsdp_with_full_state_resumes_and_loads_its_best_model(job, version):
    def work():
        trace_nothing()
        wipe()
        trainer = scored(
            {4: 1.0}, **compiled_fsdp(version, "FULL_STATE_DICT", load_best_model_at_end=True, max_steps=6)
        )
        train(trainer, On("save", 4, lambda _: note("expected", digest(trainer.model))), crash_at(3, committed=2))

    done = job.run(work, max_failures=1)

    assert done.steps == [1, 2, 3, 3, 4, 5, 6]
    assert "OptimizedModule" in done.notes("wrapper")[0]
    assert done.weights == done.expected


def test_the_callback_alone_stores_nothing_of_compiled_fsdp1(job):
    def work():
        trace_nothing()
        train_alone(build(**compiled_fsdp(1, "SHARDED_STATE_DICT", save_steps=1)))

    assert "prepare_trainer(trainer), or use FSDP2" in job.fail(work).error
    assert job.steps() == []


def test_deepspeeds_decoupled_writer_is_refused_before_the_first_step(job):
    def work():
        settings = zero(2)
        settings["deepspeed"]["checkpoint"] = {"writer": {"type": "python", "decoupled": True}}
        train(build(**settings))

    failed = job.fail(work)

    assert "Remove checkpoint.writer.decoupled" in failed.error
    assert failed.steps == []
