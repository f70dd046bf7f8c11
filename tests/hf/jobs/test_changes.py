"""What changes between two attempts either works, or is named with its consequence."""

import pytest
import ray.data
import ray.train
import torch
from transformers import Trainer

from harness.jobs.cues import note, wipe
from harness.jobs.recipes import arguments, build, gpt2, lora, rows, zero
from harness.jobs.worker import crash_at, train
from tests.hf.jobs.attempts import attempt


def test_other_arguments_are_warned_of_on_another_world_size(begun):
    done = begun.run(lambda: train(build(learning_rate=0.5, seed=1)), workers=1)

    assert done.steps == [9, 10, 11, 12]
    assert done.lines("The global batch stays 8 rows")
    assert done.lines("learning_rate 0.01 -> 0.5, seed 42 -> 1")


@pytest.mark.parametrize(("stage", "bf16"), [(1, True), (3, False)])
def test_a_zero_resize_is_exact_and_brings_each_shard_to_one_node(job, proxy, stage, bf16):

    def work():
        from deepspeed import utils

        settings = zero(stage)
        settings["deepspeed"]["zero_optimization"]["sub_group_size"] = 700  # so ZeRO-3's groups depend on the size
        settings["deepspeed"] |= {"bf16": {"enabled": bf16}}
        trainer = train(build(max_steps=2, bf16=bf16, weight_decay=0.1, **settings))
        if stage == 1:  # it links weights to their moments too soon on a CPU
            trainer.model_wrapped.optimizer._hp_optimizer_states_linked = False
            trainer.model_wrapped.optimizer._lazy_init_hp_params_optimizer_state()
        for weight in trainer.model.parameters():
            moments = [utils.safe_get_full_optimizer_state(weight, key) for key in ("exp_avg", "exp_avg_sq")]
            note("state", [each.tolist() for each in (utils.safe_get_full_fp32_param(weight), *moments)])

    first = job.submit(work).succeeded(timeout=800)
    job.cluster.start(3)
    job.cluster.wipe(1, 2, 3)
    resized = job.run(work, workers=3)
    assert resized.lines("Converted ZeRO's shards from 2 to 3")
    assert resized.notes("state", rank=2) == first.notes("state", rank=0) != []
    assert len(proxy.requests("GET", "_optim_states.pt")) == 2


@pytest.mark.cluster
def test_another_model_is_an_error(begun):
    failed = begun.fail(lambda: train(build(gpt2(layers=2))), max_failures=-1)
    assert "checkpoint of another model" in failed.error
    assert failed.steps == []


def test_an_adapter_on_another_base_is_an_error_where_zero3_has_split_it(job):

    def split(is_other):
        import deepspeed

        args, model = arguments(max_steps=1, **zero(3)), gpt2()
        if is_other:
            torch.nn.init.normal_(model.transformer.h[0].mlp.c_fc.weight)
        deepspeed.zero.Init(module=(model := lora(model)), config_dict_or_path={"train_batch_size": 2})
        return Trainer(model, args, train_dataset=rows())

    def work():
        attempt("run", lambda **_: split(is_other=False))
        attempt("run", lambda **_: split(is_other=False))
        note("same base")
        attempt("run", lambda **_: split(is_other=True))

    failed = job.fail(work)
    assert failed.notes("same base") == [True, True]
    assert "base model under the adapter" in failed.error


@pytest.mark.cluster
def test_ranks_that_would_train_apart_are_refused_and_not_retried(job):
    failed = job.fail(lambda: (note("attempt"), train(build(use_cpu=False, ddp_backend="gloo"))), max_failures=-1)
    assert "gradients are never averaged" in failed.error
    assert (failed.steps, failed.notes("attempt", rank=0)) == ([], [True])


def shard(seed):
    """Three steps to a pass."""
    share = [
        {key: value.numpy() for key, value in row.items()} for row in rows(12, ray.train.get_context().get_world_rank())
    ]
    data = ray.data.from_items(share, override_num_blocks=1)
    return data.iter_torch_batches(batch_size=2, local_shuffle_buffer_size=12, local_shuffle_seed=seed, device="cpu")


class Noting(Trainer):
    def training_step(self, model, inputs, *args):
        note("rows", inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *args)


@pytest.mark.cluster
@pytest.mark.parametrize("saved", [4, 6], ids=["in the second pass", "at the end of a pass"])
def test_a_ray_data_shard_in_a_fixed_order_resumes_exactly(job, jobs, saved):
    from ray.train.huggingface.transformers import prepare_trainer as rays

    def trainer():
        return build(data=shard(seed=1), kind=Noting, max_steps=8, save_steps=saved)

    plain = jobs().run(lambda: train(trainer(), prepare=rays))
    done = job.run(lambda: (wipe(), train(trainer(), crash_at(saved, committed=saved))), max_failures=1)

    assert done.notes("rows", rank=1) == plain.notes("rows", rank=1)
    assert done.weights == plain.weights
    assert done.lines("WARNING") == []
