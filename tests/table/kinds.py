"""Models that each keep another kind of state. A wrong or lost value of it changes the final weights."""

import random
from collections import Counter, OrderedDict
from types import SimpleNamespace

import numpy
import torch
import torch.distributed as dist
from torch import nn

from harness.device import DEVICE

KINDS = {}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Plain(nn.Module):
    """Dropout, a batch norm and a schedule. `outside` is named in `state`, and hangs on nothing that is tracked."""

    def __init_subclass__(cls):
        KINDS[cls.__name__] = cls

    def __init__(self, outside):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(8, 1)
        self.outside = lambda: outside
        self.build(outside)

    def build(self, outside):
        pass

    def forward(self, rows):
        rows = rows.to(DEVICE)
        hidden = self.change(self.body(rows[:, :4]))
        return {"loss": (self.head(hidden) - rows[:, 4:]).float().square().mean()}

    def change(self, hidden):
        return hidden

    def make_optimizer(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.05)

    def make_schedule(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def before_epoch(self, epoch, optimizer):
        pass

    def before_step(self, done, optimizer):
        pass


KINDS["Plain"] = Plain


class Frozen(Plain):
    """Training changes `requires_grad`."""

    def before_step(self, done, optimizer):
        if done == 1:
            self.flag.requires_grad_(True)

    def build(self, outside):
        self.flag = nn.Parameter(torch.ones(()), requires_grad=False)

    def change(self, hidden):
        return hidden * (2 if self.flag.requires_grad else 1)


class Unfrozen(Plain):
    """DDP does not know the new group's weights, so each rank trains them its own way."""

    def build(self, outside):
        self.body.requires_grad_(False)

    def before_step(self, done, optimizer):
        if done == 1:
            self.body.requires_grad_(True)
            optimizer.add_param_group({"params": list(self.body.parameters()), "lr": 0.01})


class UnfrozenByEpoch(Unfrozen):
    def before_step(self, done, optimizer):
        pass

    def before_epoch(self, epoch, optimizer):
        if epoch == 2:
            super().before_step(1, optimizer)


class Growing(Plain):
    """A layer and a weight appear, another weight changes its shape, and a third vanishes."""

    def build(self, outside):
        self.extra = nn.ModuleList()
        self.table = nn.Parameter(torch.randn(2, 8), requires_grad=False)
        self.doomed = nn.Parameter(torch.randn(8), requires_grad=False)

    def before_step(self, done, optimizer):
        if done in (1, 5):
            self.extra.append(nn.Linear(8, 8, device=DEVICE))
            optimizer.add_param_group({"params": list(self.extra[-1].parameters())})
            self.table.data = torch.cat([self.table.data, torch.randn(1, 8, device=DEVICE)])
        if done == 3:
            del self.doomed

    def change(self, hidden):
        for layer in self.extra:
            hidden = hidden + layer(hidden)
        return hidden + self.table.mean(0) + getattr(self, "doomed", 0)


class Marked(torch.Tensor):
    pass


class Buffers(Plain):
    """One grows, one is None at first, and one is of a subclass."""

    def build(self, outside):
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("marked", torch.zeros(8).as_subclass(Marked))

    def before_step(self, done, optimizer):
        self.seen = torch.cat([self.seen, self.head.bias.detach()])
        self.first = self.head.weight.detach()[0].clone() if self.first is None else self.first
        self.marked += 0.01

    def change(self, hidden):
        return hidden + self.seen.sum() + self.first + self.marked.as_subclass(torch.Tensor)


class Attributes(Plain):
    """Counters, a generator and an array that no `state_dict` holds. Each rank's differ."""

    def build(self, outside):
        self.count, self.noise, self.means = 0, random.Random(rank()), numpy.zeros(8, dtype="float32")

    def change(self, hidden):
        self.count += 1
        self.means += hidden.detach().float().mean(0).cpu().numpy() / 9
        return hidden * (1 + self.count / 50 + self.noise.random() / 9) - hidden.new_tensor(self.means)


class Nested(Plain):
    """The model keeps references of its own to what lies deep within the named containers."""

    def build(self, outside):
        parts = torch.zeros(8), numpy.zeros(1), Counter(), SimpleNamespace(level=0.0), torch.Generator().manual_seed(3)
        outside["parts"] = {"a": (OrderedDict(shift=parts[0]), [parts[1]]), "b": [{"c": parts[2:]}]}
        self.parts = lambda: parts

    def change(self, hidden):
        shift, total, counts, space, generator = self.parts()
        shift += torch.rand(8, generator=generator) / 9
        total += 0.01
        counts["calls"] += 1
        space.level += 0.02
        return hidden + shift.to(DEVICE) + total.item() + counts["calls"] / 99 + space.level


class LearnedScale(Plain):
    """The optimizer trains a weight that no module holds."""

    def build(self, outside):
        scale = nn.Parameter(torch.ones((), device=DEVICE))
        self.scale = lambda: scale

    def make_optimizer(self):
        return torch.optim.AdamW([*self.parameters(), self.scale()], lr=0.05)

    def change(self, hidden):
        return hidden * self.scale()


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        self.then.step() if self.last_epoch > 2 else None
        self._last_lr = [group["lr"] for group in self.optimizer.param_groups]


class InnerScheduler(Plain):
    def make_schedule(self, optimizer):
        return WarmUp(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7))


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.count = inner, 0
        self.slow = [weight.detach().clone() for weight in inner.param_groups[0]["params"]]

    def step(self, closure=None):
        loss, self.count = self.inner.step(closure), self.count + 1
        for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 3 == 0 else ():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.param_groups, self.slow, self.count = self.inner.param_groups, state["slow"], state["count"]


class OwnKeys(Plain):
    def make_optimizer(self):
        return Lookahead(super().make_optimizer())


class SharedMomentum(torch.optim.Optimizer):
    """Each rank keeps the momentum of some weights and sends their update to the others, as distributed Muon does."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})
        self.calls = 0  # which torch's state_dict leaves out

    def step(self, closure=None):
        loss, size, self.calls = (
            closure and closure(),
            dist.get_world_size() if dist.is_initialized() else 1,
            self.calls + 1,
        )
        for at, weight in enumerate(self.param_groups[0]["params"]):
            if at % size == rank():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.3)
                weight.data -= self.param_groups[0]["lr"] * momentum * (1 + self.calls / 9)
            if size > 1:
                dist.broadcast(weight.data, at % size)
        return loss


class MomentumByRank(Plain):
    def make_optimizer(self):
        return SharedMomentum(self.parameters())


class ChildNamedModule(Plain):
    def build(self, outside):
        self.module, self.weight = nn.Linear(8, 8), nn.Parameter(torch.ones(8))

    def change(self, hidden):
        return self.module(hidden) * self.weight


class EpochSetUp(Plain):
    """The start of an epoch counts, draws, changes the rate and the weights, and sets up what nothing tracks."""

    def build(self, outside):
        self.epochs, untracked = [], {}
        self.untracked = lambda: untracked

    def before_epoch(self, epoch, optimizer):
        self.epochs.append(epoch)
        self.untracked()["shift"] = torch.rand(8, device=DEVICE) * len(self.epochs)
        optimizer.param_groups[0]["lr"] *= 0.5
        self.head.weight.data *= 0.9

    def change(self, hidden):
        return hidden + self.untracked()["shift"]


class Sparse(Plain):
    """SGD's sparse momentum."""

    def build(self, outside):
        self.words = nn.Embedding(5, 8, sparse=True)

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, foreach=False)

    def change(self, hidden):
        return hidden + self.words(torch.randint(5, (1,), device=DEVICE))


class Lazy(Plain):
    """And an expanded buffer and a sparse one. Neither DDP nor the Trainer takes these."""

    def build(self, outside):
        self.head = nn.LazyLinear(1)
        self.register_buffer("wide", torch.ones(1).expand(8))
        self.register_buffer("mix", torch.eye(8).to_sparse())

    def change(self, hidden):
        self.wide[0] *= 0.99
        self.mix = self.mix * 0.99
        return hidden @ self.mix.to_dense() * self.wide.clone()
