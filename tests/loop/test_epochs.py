"""Loops as people write them, each stopped after every possible save."""

import random
from contextlib import nullcontext, suppress
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from ray_ckpt_bridge import Checkpointer, ConfigurationError
from tests.local_runs import Stopped
from tests.table.loaders import Rows


class Without:
    """What each call means with no checkpoint."""

    epochs = range

    def batches(self, loader):
        return loader


class Job:
    """It trains with dropout. `at` names the point at which it saves and stops."""

    def __init__(self, folder, at=None):
        random.seed(0)
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(5, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.folder, self.at, self.step, self.points = folder, at, 0, []

    def open(self, **state):
        if not self.folder:
            self.ours = Without()
            return nullcontext(self.ours)
        self.ours = Checkpointer(self.folder, {"model": self.model, "optimizer": self.optimizer, **state}, staged=False)
        self.step = self.ours.resume()
        return self.ours

    def train(self, batch, *, accumulation=1):
        self.model(batch).square().mean().backward()
        self.step += 1
        if self.step % accumulation == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.point("batch")

    def point(self, name):
        self.points.append((name, self.step))
        if self.points[-1] == self.at:
            self.ours.save(self.step)
            raise Stopped


def shuffled(count=6, kind=DataLoader, **options):
    return kind(Rows(count), 2, shuffle=True, **options)


def built_each_epoch(job):
    with job.open() as ours:
        for epoch in ours.epochs(3):
            rows = Subset(Rows(12), torch.randperm(12)[:6].tolist())
            for batch in ours.batches(
                DataLoader(rows, 2, shuffle=True, generator=torch.Generator().manual_seed(epoch))
            ):
                job.train(batch)
            job.point("epoch")


def one_generator_for_all_epochs(job):
    generator, rows = torch.Generator().manual_seed(5), Rows(6)
    with job.open() as ours:
        for _ in ours.epochs(3):
            for batch in ours.batches(DataLoader(rows, 2, shuffle=True, generator=generator)):
                job.train(batch)
            job.point("epoch")


def a_list_that_each_epoch_shuffles(job):
    rows, schedule = list(torch.randn(3, 2, 5)), torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    with job.open(order=(order := [0, 1, 2]), schedule=schedule) as ours:
        for _ in ours.epochs(3):
            random.shuffle(order)
            job.point("start") if job.step else None
            for batch in ours.batches(rows[at] for at in order):
                job.train(batch)
            schedule.step()
            job.point("epoch")


def two_loaders_in_turn(job):
    first, second = shuffled(4), shuffled(6)
    with job.open() as ours:
        for _ in ours.epochs(2):
            for loader in (first, second, first):
                for batch in ours.batches(loader):
                    job.train(batch)
            job.point("epoch")


def a_second_loader_in_a_cycle(job):
    def cycle(ours, loader):
        while True:
            yield from ours.batches(loader)

    main = shuffled(6)
    with job.open() as ours:
        others = cycle(ours, shuffled(4))
        for _ in ours.epochs(3):
            for batch in ours.batches(main):
                job.train(batch + next(others))
            job.point("epoch")


def two_loaders_zipped(job):
    first, second = shuffled(6), shuffled(8)
    with job.open() as ours:
        for _ in ours.epochs(3):
            for one, other in zip(ours.batches(first), ours.batches(second), strict=False):
                job.train(one + other)


def with_evaluations_of_a_named_loader(job):
    """Before, within and after the loop over batches. Each one's result changes the rate."""

    def evaluate(name):
        job.model.eval()
        scores = [job.model(batch).sum().item() for batch in held_out]
        job.model.train()
        job.optimizer.param_groups[0]["lr"] = 0.1 / (1 + abs(scores[1]))
        job.point(name)

    loader, held_out = shuffled(), DataLoader(list(torch.randn(4, 5)), 2)
    with job.open(loader=loader, held_out=held_out) as ours:
        for _ in ours.epochs(2):
            evaluate("before")
            for batch in loader:
                job.model(batch).square().mean().backward()
                job.optimizer.step()
                job.step += 1
                job.optimizer.zero_grad()
                evaluate("within")
            evaluate("after")


def accelerates_own_way(job):
    from accelerate import Accelerator

    loader = (accelerator := Accelerator(cpu=True)).prepare(shuffled())
    with job.open(accelerator=accelerator):
        first, skipped = divmod(job.step, len(loader))
        for epoch in range(first, 3):
            for batch in accelerator.skip_first_batches(loader, skipped) if skipped and epoch == first else loader:
                job.train(batch)


def two_phases(job):
    loader = shuffled(4)
    with job.open() as ours:
        for scale in (1, 2):
            for _ in ours.epochs(2):
                for batch in ours.batches(loader):
                    job.train(batch * scale)
                job.point("epoch")


def by_steps_alone(job):
    loader = shuffled()
    with job.open() as ours:
        while job.step < 9:
            for batch in ours.batches(loader):
                job.train(batch)


def amid_accumulation(job):
    loader = shuffled()
    with job.open() as ours:
        for _ in ours.epochs(2):
            for batch in ours.batches(loader):
                job.train(batch, accumulation=2)


def with_a_look_at_the_first_batch(job):
    with job.open(loader=(loader := DataLoader(list(torch.randn(6, 5)), 2, generator=torch.Generator()))) as ours:
        next(iter(loader))
        for _ in ours.epochs(2):
            for batch in loader:
                job.train(batch)


def without_a_loader(job):
    with job.open() as ours:
        for _ in ours.epochs(3):
            job.train(torch.randn(2, 5))


def ordered(kind=DataLoader):
    return kind(rows := Rows(6), 2, sampler=DistributedSampler(rows, 1, 0))


def epoch_from_the_step(job, loader=ordered):
    with job.open(loader=(loader := loader())):
        for epoch in range(job.step // len(loader), 3):
            getattr(loader.sampler, "set_epoch", id)(epoch)
            for batch in loader:
                job.train(batch)
            job.point("epoch")


def epoch_from_the_step_with_no_set_epoch(job):
    epoch_from_the_step(job, lambda: shuffled(kind=StatefulDataLoader))


def epoch_raised_after_the_save(job, loader=ordered):
    with job.open(loader=(loader := loader()), progress=(progress := {"epoch": 0})):
        while progress["epoch"] < 3:
            getattr(loader.sampler, "set_epoch", id)(progress["epoch"])
            for batch in loader:
                job.train(batch)
            job.point("before it is raised")
            progress["epoch"] += 1
            job.point("epoch")


def epoch_raised_after_the_save_with_no_set_epoch(job):
    epoch_raised_after_the_save(job, shuffled)


LOOPS = [
    built_each_epoch,
    one_generator_for_all_epochs,
    a_list_that_each_epoch_shuffles,
    two_loaders_in_turn,
    a_second_loader_in_a_cycle,
    two_loaders_zipped,
    with_evaluations_of_a_named_loader,
    accelerates_own_way,
    two_phases,
    by_steps_alone,
    amid_accumulation,
    with_a_look_at_the_first_batch,
    without_a_loader,
    epoch_from_the_step,
    epoch_from_the_step_with_no_set_epoch,
    epoch_raised_after_the_save,
    epoch_raised_after_the_save_with_no_set_epoch,
]


def outcome(job):
    return job.step, job.model[1].weight.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_ends_as_without_this_package_wherever_it_stops(tmp_path, loop):
    loop(plain := Job(None))
    wrong = []
    for index, point in enumerate(plain.points[:11]):
        with pytest.raises(Stopped):
            loop(Job(tmp_path / str(index), point))
        loop(again := Job(tmp_path / str(index)))
        wrong += [point] * (outcome(again) != outcome(plain))
    assert wrong == []


def test_batches_sets_the_epoch_unless_the_loop_has_and_has_the_loaders_length(tmp_path):
    loader, seen = ordered(), []
    with Checkpointer(tmp_path) as ours:
        for epoch in ours.epochs(4):
            loader.sampler.set_epoch(100) if epoch == 3 else None
            assert len(batches := ours.batches(loader)) == len([*batches]) == 3
            seen.append(loader.sampler.epoch)
    assert seen == [0, 1, 2, 100]
    assert type(loader) is DataLoader


def test_a_finished_loop_trains_on_only_with_a_higher_count(tmp_path):
    def epochs(count, leaves_at=None):
        with Checkpointer(tmp_path) as ours:
            step, seen = ours.resume(), []
            for epoch in ours.epochs(count):
                seen.append(epoch)
                if epoch == leaves_at:
                    break
            ours.save(step + 1)
        return seen

    assert [epochs(2), epochs(2), epochs(9, leaves_at=3), epochs(9), epochs(5)] == [[0, 1], [], [2, 3], [], [4]]


def test_a_save_amid_batches_that_are_not_followed_is_refused_within_that_epoch(tmp_path):
    job = Job(tmp_path)
    with (
        pytest.raises(ConfigurationError, match=r"Epoch 0 trained on after a save.*batches\(loader\)"),
        job.open() as ours,
    ):
        for _ in ours.epochs(2):
            for batch in shuffled():
                job.train(batch)
                ours.save(job.step)


def test_a_change_of_the_rate_after_an_epochs_save_is_named(tmp_path, caplog):
    job = Job(tmp_path)
    with job.open() as ours:
        for _ in ours.epochs(2):
            for batch in islice(ours.batches(shuffled()), 2):
                job.train(batch)
            ours.save(job.step)
            job.optimizer.param_groups[0]["lr"] /= 2
    assert caplog.text.count("Make the save the last thing in the epoch") == 1


def test_what_the_loop_changes_after_resume_stays_when_its_epoch_comes_again(tmp_path):
    for at, limit in ((("batch", 4), 1), (None, 2)):
        job = Job(tmp_path, at)
        with suppress(Stopped), job.open(settings=(settings := {"limit": 1, "epochs": 0})) as ours:
            settings["limit"], job.optimizer.param_groups[0]["lr"] = limit, limit / 10
            for _ in ours.epochs(2):
                settings["epochs"] += 1
                for batch in ours.batches(shuffled()):
                    job.train(batch)
    assert (settings, job.optimizer.param_groups[0]["lr"]) == ({"limit": 2, "epochs": 2}, 0.2)
