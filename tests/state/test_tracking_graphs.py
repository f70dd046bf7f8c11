"""Any graph of objects, changed in any way, comes back into a freshly built one with the same shared references.

A graph is built and changed by a list of edits, so that the same list gives the same graph again.
"""

import random
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_ckpt_bridge.state.tracking import graph
from tests.state.test_tracking import Attempt, Holder, rows


class Counting:
    def __init__(self):
        self.count, self.total = 0, torch.zeros(1)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def linear(number):
    torch.manual_seed(number)
    module = torch.nn.Linear(1, 1 + number % 2)
    module.a, module.p = 0, torch.nn.Parameter(torch.ones(1))  # of a module, only a deleted submodule is tracked
    return module


NEW = {
    "number": lambda number: number,
    "tensor": lambda number: torch.full([1 + number % 2], float(number)),
    "parameter": lambda number: torch.nn.Parameter(torch.full([1 + number % 2], float(number))),
    "array": lambda number: numpy.full(1 + number % 2, number),
    "list": lambda number: [],
    "dict": lambda number: [{}, OrderedDict(), defaultdict(list), defaultdict(int)][number % 4],
    "deque": lambda number: deque(maxlen=[None, 2][number % 2]),
    "set": lambda number: {number},
    "table": lambda number: rows(65 + number % 2),
    "object": lambda number: [Holder, SimpleNamespace][number % 2](),
    "stateful": lambda number: Counting(),
    "module": linear,
    "python generator": random.Random,
    "numpy generator": numpy.random.default_rng,
    "torch generator": lambda number: torch.Generator().manual_seed(number),
}
ATTRIBUTES = (Holder, SimpleNamespace, torch.nn.Module)


def children(value):
    """What edits can reach. The inside of a `state_dict` is a copy, so nothing outside may refer to it."""
    if isinstance(value, torch.nn.Module):
        return sorted({"a": value.a, **value._parameters, **value._modules}.items())
    if isinstance(value, ATTRIBUTES):
        return sorted(vars(value).items())
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def reachable(root):
    found = [root]
    for value in found:
        for _, each in children(value)[:4]:
            if not isinstance(each, int | float | str) and not any(each is known for known in found):
                found.append(each)
    return found


def put(holder, number, value):
    key = "abc"[number % 3]
    if isinstance(holder, torch.nn.Module):
        key = "p" if isinstance(value, torch.nn.Parameter) else "m" if isinstance(value, torch.nn.Module) else "a"
    if isinstance(holder, ATTRIBUTES):
        setattr(holder, key, value)
    elif isinstance(holder, dict):
        holder[key] = value
    elif number % 3 < len(holder):
        holder[number % 3] = value
    else:
        holder.append(value)


def replace(holders, old, new):
    """In every place that refers to it."""
    for holder in holders:
        for key, each in children(holder) if not isinstance(holder, torch.nn.Module) else ():
            if each is old:
                setattr(holder, key, new) if isinstance(holder, ATTRIBUTES) else holder.__setitem__(key, new)


def remove(holder, number):
    if keys := [key for key, _ in children(holder) if key == "m" or not isinstance(holder, torch.nn.Module)]:
        key = keys[number % len(keys)]
        delattr(holder, key) if isinstance(holder, ATTRIBUTES) else holder.__delitem__(key)


def change(value, number):
    if isinstance(value, torch.Tensor):
        value.requires_grad_(not value.requires_grad) if number % 4 == 3 else value.data.add_(1)
    elif isinstance(value, numpy.ndarray):
        value += 1
    elif isinstance(value, list | deque):
        value.reverse()
    elif isinstance(value, set):
        value.add(number)
    elif isinstance(value, Counting):
        value.count, value.total = value.count + 1, value.total + 1
    elif isinstance(value, random.Random | numpy.random.Generator):
        value.random()
    elif isinstance(value, torch.Generator):
        torch.rand(1, generator=value)


def edit(root, edits):
    for what, where, which, number in edits:
        values = reachable(root)
        holders = [each for each in values if isinstance(each, (*ATTRIBUTES, dict, list, deque))]
        holder, value = holders[where % len(holders)], values[which % len(values)]
        if what in NEW and where % 3 == 2 and value is not root:
            replace(holders, value, NEW[what](number))
        elif what in NEW:
            put(holder, which, NEW[what](number))
        elif what in ("share", "tuple"):
            is_a_loop_of_modules = isinstance(value, torch.nn.Module) and isinstance(holder, torch.nn.Module)
            if not is_a_loop_of_modules:  # which torch itself does not support
                put(holder, number, value if what == "share" else (value, number))
        elif what == "remove":
            remove(holder, number)
        else:
            change(value, number)
    return root


def described(value, seen=None):
    """Equal for two graphs only if they hold the same values, and share the same objects."""
    seen = {} if seen is None else seen
    if isinstance(value, int | float | str):
        return value
    if id(value) in seen:
        return f"object {seen[id(value)]}"
    if not isinstance(value, tuple):
        seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor | numpy.ndarray):
        own = value.dtype, value.tolist(), getattr(value, "requires_grad", None)
    elif isinstance(value, Counting):
        own = value.count, value.total.tolist()
    elif isinstance(value, random.Random):
        own = hash(value.getstate()[1])
    elif isinstance(value, numpy.random.Generator):
        own = value.bit_generator.state
    elif isinstance(value, torch.Generator):
        own = hash(value.get_state().numpy().tobytes())
    else:
        own = value if isinstance(value, set) else getattr(value, "maxlen", getattr(value, "default_factory", None))
    return type(value), own, [(key, described(each, seen)) for key, each in children(value)]


def check(new_folder, built, set_up, *attempts):
    def start():
        return Attempt(edit(Holder(), built), lambda root: edit(root, set_up))

    attempt = start()
    for edits in attempts:
        expected = described(edit(attempt.root, edits))
        record = attempt.step().save(folder := new_folder()).record
        if record.refused or record.lost:  # an error or a warning, which only an object with a `state_dict` may cause
            assert "Counting" in str(expected)
            return
        attempt = start()
        assert described(attempt.resume(folder)) == expected


@st.composite
def cases(draw):
    """Edits for the build, the set-up and two attempts. With few kinds of object in a case, they meet more often."""
    kinds = [*draw(st.permutations(list(NEW)))[:3], draw(st.sampled_from(["list", "dict", "object"]))]
    changes = [*kinds, "share", "share", "share", "change", "change", "remove", "tuple"]

    def edits(choices, least, most):
        one = st.tuples(st.sampled_from(choices), *[st.integers(0, 11)] * 3)
        return draw(st.lists(one, min_size=least, max_size=most))

    return edits([*kinds, *changes], 6, 12), edits(changes, 0, 3), edits(changes, 3, 8), edits(changes, 0, 6)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(cases())
def test_any_graph_comes_back_twice_in_a_row(tmp_path_factory, case):
    check(lambda: tmp_path_factory.mktemp("saved"), *case)


# Each is the edits of the build, of the set-up and of training.
RARE = {
    "a shared object is replaced": ([("tensor", 0, 0, 0), ("share", 0, 1, 1)], [], [("tensor", 2, 1, 1)]),
    "a shared generator is split": (
        [("python generator", 0, 0, 0), ("share", 0, 1, 1)],
        [],
        [("python generator", 0, 1, 1)],
    ),
    "a deque gets a maxlen": ([("deque", 0, 0, 0)], [], [("deque", 0, 0, 1)]),
    "a defaultdict gets another factory": ([("dict", 0, 0, 2)], [], [("dict", 0, 0, 3)]),
    "a submodule is deleted": ([("module", 0, 0, 0), ("module", 1, 0, 0)], [], [("remove", 1, 0, 0)]),
    "training undoes the set-up": ([("array", 0, 0, 0)], [("change", 0, 1, 0)], [("array", 0, 0, 0)]),
}


@pytest.mark.parametrize("case", RARE)
def test_a_case_that_few_random_graphs_have(tmp_path_factory, case):
    check(lambda: tmp_path_factory.mktemp("saved"), *RARE[case], [])


def test_a_maxlen_that_training_left_alone_is_the_resumed_jobs(tmp_path):
    first = Attempt(Holder(window=deque(maxlen=2)))
    first.root.window.append(1)
    first.save(tmp_path)
    assert repr(Attempt(Holder(window=deque(maxlen=5))).resume(tmp_path).window) == "deque([1], maxlen=5)"


def test_a_weight_that_the_set_up_freezes_and_training_unfreezes_stays_unfrozen(tmp_path):
    class OfAModel(Attempt):
        def walk(self):
            walk = graph.Walk(self.context)
            walk.add_model(("model",), self.root, modes=False)
            return walk.finish()

    def start():
        return OfAModel(linear(0), lambda model: model.requires_grad_(False))

    (first := start()).root.weight.requires_grad_(True)
    first.save(tmp_path)
    resumed = start().resume(tmp_path)
    assert (resumed.weight.requires_grad, resumed.bias.requires_grad) == (True, False)


def test_a_dict_that_answers_for_its_attributes_is_asked_for_none(tmp_path):
    class Settings(dict):
        __getattr__ = dict.__getitem__

    assert not Attempt(Holder(settings=Settings(rate=1))).save(tmp_path).record.entries
