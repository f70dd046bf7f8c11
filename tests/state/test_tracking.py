"""What changed is stored and put back, with no Trainer around it."""

import argparse
import copy
import datetime
import time
import tracemalloc
from collections import Counter, deque
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ray_ckpt_bridge.core import layouts
from ray_ckpt_bridge.state.tracking import changes, clocks, files, graph, tensors
from ray_ckpt_bridge.state.tracking.restorer import Restorer

DAY = 86400


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Declared(Holder):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def alone(purpose, value, decide):
    return decide([value])


class Attempt:
    """Calls the tracking in the order in which a Trainer does."""

    def __init__(self, root, set_up=lambda root: None):
        self.root, self.costs = root, []
        self.context = graph.Context(lambda *cost: self.costs.append(cost))
        self.changes = changes.ChangeTracker(self.walk(), self.context)
        self.changes.begin(self.walk())
        set_up(root)
        self.changes.set_up(self.walk())

    def walk(self):
        walk = graph.Walk(self.context)
        walk.add(("it",), self.root)
        return walk.finish()

    def step(self, **attributes):
        vars(self.root).update(attributes)
        self.changes.watcher.sample()
        return self

    def save(self, folder):
        self.record = self.changes.record(self.walk(), lambda *_: False, alone)
        if self.record.entries:
            files.write(folder / layouts.loop_rank_file(0), self.record, {"world_size": 1}, {}, ())
        return self

    def resume(self, folder):
        if files.SavedRecords.exists(folder):
            saved = files.SavedRecords(folder, 0, 1)
            restoring = Restorer(self.walk(), saved.entries, saved.read, "cpu")
            with torch.no_grad():
                restoring.run()
            assert not restoring.unfit
            self.changes.restored(saved.entries, restoring.done)
        return self.root


@pytest.fixture
def later(monkeypatch):
    """Moves both clocks on by a day."""

    def move():
        for name in ("time", "monotonic"):
            monkeypatch.setattr(time, name, lambda real=getattr(time, name): real() + DAY)  # noqa: B008
        monkeypatch.setattr(clocks, "_STARTED", {"wall": time.time() - 3600, "monotonic": time.monotonic() - 1})

    return move


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_the_digest_for_accelerators_sees_any_one_value_and_any_move(dtype):
    values = (torch.arange(200_001) % 251).to(dtype)[1:]
    changed = [values.roll(1), values.roll(4093 * 8), values.view(400, 500).t()]
    for place in (0, 70_001, len(values) - 1):
        changed.append(values.clone())
        changed[-1][place] += 8
    assert tensors.device_digest(values) == tensors.device_digest(values.clone())
    assert len({tensors.device_digest(each) for each in [values, *changed]}) == len(changed) + 1


# Names and neighbours.


@pytest.mark.parametrize(
    "neighbour", [time.time, time.monotonic, datetime.datetime.now, lambda: torch.device("cpu"), lambda: Path("a")]
)
def test_a_boolean_comes_back_whatever_value_is_set_with_it(tmp_path, neighbour):
    Attempt(Holder(began=None, decayed=False)).step(began=neighbour(), decayed=True).save(tmp_path)
    resumed = Attempt(Holder(began=None, decayed=False)).resume(tmp_path)
    assert resumed.decayed is True
    assert type(resumed.began) is type(neighbour())


@pytest.mark.parametrize("wrap", [lambda handle: handle, lambda handle: [handle], lambda handle: Holder(it=handle)])
def test_only_the_boolean_that_is_set_with_a_hook_stays_out(tmp_path, wrap):
    def build():
        return Holder(handle=None, is_hooked=False, warm=False, decayed=False)

    first = Attempt(build()).step(warm=True)
    first.step(handle=wrap(torch.nn.ReLU().register_forward_hook(print)), is_hooked=True).step(decayed=True)
    assert first.save(tmp_path).record.left_out[changes.FLAGS] == {"it.is_hooked"}
    assert vars(Attempt(build()).resume(tmp_path)) == {**vars(build()), "warm": True, "decayed": True}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, "hard") for name in ("task_key", "key", "token", "last_token", "author")],
        ("metric_key", "eval_gsm8k_level_3_accuracy"),
        ("tokenizer_name", "meta-llama/Llama-3.1-8B-Instruct"),
        ("pad_token", "<|endoftext|>"),
        ("cache_key", "9f86d081884c7d659a2feaa0c55ad015"),
    ],
)
def test_ordinary_text_comes_back_whatever_its_name(tmp_path, name, value):
    Attempt(Holder(**{name: "easy"})).step(**{name: value}).save(tmp_path)
    assert vars(Attempt(Holder(**{name: "easy"})).resume(tmp_path)) == {name: value}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, "made-up-1") for name in ("password", "apiKey", "client_secret", "hf_token", "token", "_cookie")],
        ("service_key", "made0up1MADE2up3" * 2),
        ("note", "hf_" + "m" * 34),
        ("url", "postgres://me:made-up@host/db"),
        ("api_keys", ["made-up-1"]),
        ("api_keys", ["made-up-1"] * 100),
        ("headers", {"Authorization": "made-up-1"}),
        ("environment", {**dict.fromkeys(map(str, range(100)), "x"), "AWS_SECRET_ACCESS_KEY": "made-up-1"}),
        ("users", [{"password": "made-up-1"} for _ in range(100)]),
    ],
)
@pytest.mark.parametrize("kind", [Holder, Declared])
def test_a_credential_is_not_stored_and_what_is_beside_it_is(tmp_path, kind, name, value):
    first = Attempt(kind(**{name: None}, count=0)).step(**{name: value}, count=1).save(tmp_path)
    [file] = tmp_path.rglob("*.pt")
    assert not any(part in file.read_bytes() for part in (b"made-up", b"made0up", b"hf_m"))
    assert any(f"it.{name}" in each for names in first.record.left_out.values() for each in names)
    assert Attempt(kind(**{name: None}, count=0)).resume(tmp_path).count == 1


@pytest.mark.parametrize("name", ["tokens_since_eval", "total_time", "last"])
@pytest.mark.parametrize("clock", [time.monotonic, time.time])
def test_a_number_in_a_clocks_range_comes_back(tmp_path, monkeypatch, name, clock):
    monkeypatch.setitem(clocks._STARTED, "monotonic", 0.0)
    for _ in range(2):  # the second attempt has not seen it grow
        attempt = Attempt(Holder(**{name: 0.0}))
        if not getattr(attempt.resume(tmp_path), name):
            attempt.step(**{name: 0.25})
        attempt.step(**{name: (value := clock())}).save(tmp_path)
        assert vars(Attempt(Holder(**{name: 0.0})).resume(tmp_path)) == {name: value}


@pytest.mark.parametrize("value", [3.0, 3.25])
def test_a_number_that_is_first_seen_in_the_monotonic_range_comes_back(tmp_path, monkeypatch, value):
    monkeypatch.setitem(clocks._STARTED, "monotonic", 0.0)
    Attempt(Holder(tokens_since_eval=0)).step(tokens_since_eval=value).save(tmp_path)
    assert Attempt(Holder(tokens_since_eval=0)).resume(tmp_path).tokens_since_eval == value


READERS = {
    "wall": lambda: time.time(),
    "monotonic": lambda: time.monotonic(),
    "rounded": lambda: int(time.time()),
}


@pytest.mark.parametrize("clock", READERS)
@pytest.mark.parametrize("when", ["set-up", "first step"])
@pytest.mark.parametrize("kind", [Holder, Declared])
def test_a_time_limit_starts_again_on_a_resume(tmp_path, later, clock, when, kind):
    read = READERS[clock]

    def start(it):
        it.is_started, it.began, it.deadline = True, read(), read() + 3600

    def build():
        return Attempt(kind(is_started=False, began=None, deadline=None), *[start] * (when == "set-up"))

    first = build()
    start(first.root)
    assert first.step().save(tmp_path).record.left_out[changes.CLOCKS] == {"it.began", "it.deadline"}
    later()
    resumed = build().resume(tmp_path)
    assert resumed.is_started
    assert read() - resumed.began < 600 < resumed.deadline - read()


def test_a_deadline_that_has_passed_is_set_anew(tmp_path, later):
    first = Attempt(Holder(deadline=None)).step(deadline=time.time() + 3600)
    later()
    first.save(tmp_path)
    assert Attempt(Holder(deadline=None)).resume(tmp_path).deadline > time.time() + 600


def test_a_monotonic_reading_is_known_under_any_name(tmp_path, later):
    first = Attempt(Holder(mark=0.0, older=0.0)).step(mark=time.monotonic())
    first.step(older=first.root.mark, mark=time.monotonic()).save(tmp_path)
    later()
    resumed = Attempt(Holder(mark=0.0, older=0.0)).resume(tmp_path)
    assert time.monotonic() - min(resumed.mark, resumed.older) < 600


def test_a_history_keeps_its_rows_and_the_time_between_them(tmp_path, later):
    rows = [{"step": step, "time": time.time() - 100 + 10 * step} for step in range(3)]
    Attempt(Holder(history=[])).step(history=rows).save(tmp_path)
    later()
    history = Attempt(Holder(history=[])).resume(tmp_path).history
    assert [row["step"] for row in history] == [0, 1, 2]
    assert history[2]["time"] - history[0]["time"] == pytest.approx(20, abs=5)
    assert time.time() - history[2]["time"] < 600


# What training makes.


def test_an_optimizer_that_training_made_comes_back_on_the_same_weights(tmp_path):
    def build():
        return Holder(weight=torch.nn.Parameter(torch.ones(2)), optimizer=None, schedule=None, own=None)

    def step(it):
        it.weight.grad = it.weight.detach() ** 2
        it.optimizer.step()
        it.schedule.step()

    first = Attempt(build())
    optimizer = torch.optim.Adam([first.root.weight], lr=0.1)
    first.step(optimizer=optimizer, schedule=torch.optim.lr_scheduler.StepLR(optimizer, 1), own=Declared(count=1))
    step(first.root)
    first.save(tmp_path)
    resumed = Attempt(build()).resume(tmp_path)
    for _ in range(2):
        step(first.root), step(resumed)
    assert torch.equal(resumed.weight, first.root.weight)
    assert resumed.own.count == 1


def test_a_scaler_that_training_made_is_refused_as_it_would_come_back_broken(tmp_path):
    first = Attempt(Holder(scaler=None)).step(scaler=torch.amp.GradScaler("cpu"))
    assert first.save(tmp_path).record.refused == ["it.scaler"]


def test_a_state_dict_may_hold_any_object_that_does_not_change(tmp_path):
    def build():
        return Holder(part=Declared(count=0, rule=lambda: 1, limits=slice(1, 2)))

    first = Attempt(build())
    first.root.part.count = 1
    assert not first.save(tmp_path).record.refused
    resumed = Attempt(build()).resume(tmp_path).part
    assert (resumed.count, resumed.rule(), resumed.limits) == (1, 1, slice(1, 2))
    first.root.part.limits = slice(2, 3)
    assert first.save(tmp_path).record.refused == ["it.part.limits"]


# Large data.


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def mapped(tmp_path):
    numpy.save(tmp_path / "data.npy", numpy.arange(1 << 21))
    return lambda mode="r": numpy.load(tmp_path / "data.npy", mmap_mode=mode)


@pytest.mark.parametrize("when", ["built", "set-up", "training"])
def test_a_read_only_map_is_neither_read_nor_stored(tmp_path, mapped, when):
    def build():
        def set_up(it):
            it.data = mapped() if when == "set-up" else it.data

        return Attempt(Holder(data=mapped() if when == "built" else None), set_up)

    first = build().step(**{"data": mapped()[5::2]} if when == "training" else {})
    (tmp_path / "data.npy").open("r+b").truncate(4096)  # a read would now be a bus error
    assert not first.save(tmp_path).record.tensors
    numpy.save(tmp_path / "data.npy", numpy.arange(1 << 21))
    assert numpy.array_equal(build().resume(tmp_path).data, first.root.data)


@pytest.mark.parametrize("view", [lambda array: array, lambda array: array[::2], lambda array: array.reshape(2, -1).T])
def test_a_writable_array_is_read_with_no_copy(tmp_path, mapped, view):
    it = Holder(data=view(mapped("c")), text="x" * (1 << 24))
    assert peak_of(lambda: Attempt(it).save(tmp_path)) < 1 << 21
    assert not files.SavedRecords.exists(tmp_path)


def test_a_read_only_view_of_a_writable_array_is_state(tmp_path):
    first = Attempt(Holder(data=numpy.broadcast_to(array := numpy.zeros(1 << 18), (1, 1 << 18))))
    array[-1] = 1
    assert first.save(tmp_path).record.tensors


def rows(count=1000):
    return [{"id": index, "text": f"row {index}", "ids": [index, 1], "weight": 1.0} for index in range(count)]


def test_rows_of_plain_data_are_one_value(tmp_path):
    first = Attempt(Holder(rows=rows(30_000)))
    assert len(first.walk()) == 2
    assert not first.save(tmp_path).record.entries
    assert not first.costs


def test_a_record_from_before_tables_is_restored_into_the_rows(tmp_path):
    """It has an entry for each value that changed."""
    it = Holder(rows=rows(100))
    walk = graph.Walk(graph.Context(is_compact=False))
    walk.add(("it",), it)
    Restorer(walk.finish(), {("it", "rows", 3, "weight"): {"kind": "plain", "value": 2.0}}, None, "cpu").run()
    assert [row["weight"] for row in it.rows[2:5]] == [1, 2, 1]


def test_rows_come_back_with_all_that_shares_them(tmp_path):
    def build():
        data = rows()
        return Holder(current=data[0], also=data[0], rows=data, by_id={row["id"]: row for row in data}, ids=[])

    first = Attempt(build())
    first.step(current=first.root.rows[5], ids=first.root.rows[7]["ids"]).root.current["weight"] = 2.0
    first.save(tmp_path)
    kept = (attempt := Attempt(build())).root.rows
    it = attempt.resume(tmp_path)
    assert vars(it) == vars(first.root)
    assert it.rows is kept
    assert it.current is it.rows[5] is it.by_id[5]
    assert it.also is it.rows[0]
    assert it.ids is it.rows[7]["ids"]


@pytest.mark.parametrize(
    ("unit", "data"),
    [
        ("values one by one", lambda: [Holder(id=index) for index in range(1001)]),
        ("values of plain data", rows),
        ("bytes of arrays", lambda: [numpy.zeros(100), numpy.zeros(100)]),
    ],
)
def test_the_attribute_that_passes_a_budget_is_named_before_the_first_step(monkeypatch, unit, data):
    monkeypatch.setitem(graph.BUDGET, unit, 1000)
    assert {*Attempt(Holder(small=[1], large=data(), constant=tuple(range(2000)))).costs} == {("it.large", unit)}


# Views of weights.


@pytest.mark.parametrize("view", [lambda weight: weight.data, lambda weight: weight.t(), lambda weight: weight[1:]])
def test_a_view_of_a_weight_is_not_stored_and_comes_back_as_a_view(tmp_path, view):
    def build():
        torch.manual_seed(0)
        return Holder(early=None, teacher=torch.nn.Linear(3, 3).requires_grad_(False))

    first = Attempt(build())
    first.root.early = first.root.teacher.cached = view(first.root.teacher.weight)
    assert not first.save(tmp_path).record.tensors
    it = Attempt(build()).resume(tmp_path)
    it.teacher.weight.data += 1
    assert torch.equal(it.early, view(it.teacher.weight))
    assert it.teacher.cached is it.early


def test_a_tensor_of_which_a_weight_is_only_a_part_is_state(tmp_path):
    def build():
        return Holder(flat=(flat := torch.zeros(4)), weight=torch.nn.Parameter(flat[:2]))

    first = Attempt(build())
    first.root.flat += 1
    first.save(tmp_path)
    assert Attempt(build()).resume(tmp_path).flat.tolist() == [1] * 4


# Any state.

KEYS = st.sampled_from(["a", "b", "", 0, 1, (0, "a"), None, b""])
SCALARS = st.one_of(
    KEYS,
    st.booleans(),
    st.integers(),
    st.floats(-1e3, 0),
    st.sampled_from([torch.float16, Fraction(1, 3), Path("a"), 1j, range(3), datetime.timedelta(1, 2, 3), 1 << 4000]),
)
NUMBERS = st.lists(st.integers(0, 3), max_size=3)
LEAVES = st.one_of(
    SCALARS,
    NUMBERS.map(torch.tensor),
    NUMBERS.map(numpy.array),
    st.sampled_from([numpy.float32(2), numpy.array(["a", "bc"]), numpy.array(1.5)]).map(copy.copy),
    NUMBERS.map(Counter),
    st.sets(KEYS, max_size=3),
    st.sampled_from([2, 65, 66]).map(rows),
)


def holding(values):
    items, named = st.lists(values, max_size=3), st.dictionaries(st.sampled_from("ab"), values)
    objects = [
        named.map(lambda each, kind=kind: kind(**each)) for kind in (Holder, SimpleNamespace, argparse.Namespace)
    ]
    return st.one_of(items, items.map(tuple), items.map(deque), st.dictionaries(KEYS, values, max_size=3), *objects)


def described(value):
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        return type(value), str(value.dtype), value.tolist()
    if isinstance(value, list | tuple | deque | dict):
        return type(value), [(key, described(each)) for key, each in graph.children_of(value).items()]
    if isinstance(value, Holder | SimpleNamespace | argparse.Namespace):
        return type(value), {key: described(each) for key, each in vars(value).items()}
    return type(value), value


@pytest.mark.slow
@settings(max_examples=150, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(states=st.lists(st.recursive(LEAVES, holding, max_leaves=6), min_size=3, max_size=3))
def test_any_state_comes_back_over_any_other_and_again(tmp_path_factory, states):
    built, *trained = states
    saved = tmp_path_factory.mktemp("none")
    for state in trained:
        attempt = Attempt(Holder(state=copy.deepcopy(built)))
        attempt.resume(saved)
        attempt.step(state=state).save(saved := tmp_path_factory.mktemp("saved"))
        assert described(Attempt(Holder(state=copy.deepcopy(built))).resume(saved).state) == described(state)
