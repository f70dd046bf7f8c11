import pytest

from ray_ckpt_bridge import ConfigurationError
from ray_ckpt_bridge.core import names
from ray_ckpt_bridge.core.names import Claim, SaveName


def test_a_name_says_what_it_is():
    name = SaveName(Claim(2, "ab12"), 3, 500)
    assert str(name) == "checkpoint_a000002_000003_step00000500_ab12"
    assert names.parse(str(name)) == name


def test_order_goes_by_attempt_then_run_id_then_save_and_never_by_step():
    ours = [
        (1, "b", 1, 900),
        (1, "b", 2, 900),
        (2, "a", 9, 50),
        (2, "b", 1, 5),
        (999_999, "a", 1, 1),
        (10**6, "a", 1, 1),
    ]
    ordered = ["checkpoint_2025-12-31_23-59-59.5", "checkpoint_2099-01-01_00-00-00.000001"]
    ordered += [str(SaveName(Claim(attempt, run), number, step)) for attempt, run, number, step in ours]
    assert sorted(set(ordered), key=names.order) == ordered
    assert sorted(ordered[:5]) == ordered[:5]  # as a bucket lists them
    assert all(map(names.is_checkpoint, ordered))


@pytest.mark.parametrize(
    "name", ["checkpoint-5", "attempts", "checkpoint_manager_snapshot.json", "checkpoint_000001\n"]
)
def test_other_names(name):
    assert (names.parse(name), names.is_checkpoint(name)) == (None, False)


def test_claims_are_sorted_and_strays_ignored():
    assert names.parse_claims(["000010_a", ".x.tmp", "000009_b", "9_c"]) == [(9, "b"), (9, "c"), (10, "a")]


def test_export_names():
    assert names.export_name(" final model/") == "final model"
    for name in ("", "..", "a/b", "x" * 129):
        with pytest.raises(ConfigurationError, match="cannot name an export"):
            names.export_name(name)


@pytest.mark.parametrize("name", ["base", "lr 1e-4 + warm-up", "100%", "sweep/7", "base/", "llama:7b@2", "checkpoint"])
def test_run_names(name):
    names.check_run_name(name)


@pytest.mark.parametrize(
    ("reason", "bad"),
    [
        ("ASCII", ["café", "模型", "base\n", "a\tb", "base\xa0"]),
        ("space", ["base ", " base", "base /", "sweep/ 7"]),
        (r"a \?", ["base?", "base?lr=3"]),
        ("below storage_path", ["/base", ".", "..", "a/../base", "a//b", "/"]),
        ("name of a checkpoint", ["checkpoint_000001", "base/checkpoint_a000001_000001_step00000001_a"]),
    ],
)
def test_run_names_that_would_fail_or_be_read_as_another(reason, bad):
    for name in bad:
        with pytest.raises(ConfigurationError, match=rf"{reason}.*RunConfig\(name="):
            names.check_run_name(name)
