import pytest

from ray_ckpt_bridge import ConfigurationError
from ray_ckpt_bridge.store.selection.selector import Selector


def test_typed_values_equal_clean_ones():
    assert Selector(" 500 ", stage="1") == Selector(500, stage=1)
    assert Selector(export="model/") == Selector(export="model")
    assert Selector(best=None).is_newest


@pytest.mark.parametrize("fields", [{"step": 0}, {"stage": 0}, {"best": True}, {"export": "a"}, {"kept": "a"}])
def test_any_field_asks_for_one_checkpoint(fields):
    assert not Selector(**fields).is_newest
    assert Selector(**fields).is_by_name == fields.keys().isdisjoint({"stage", "best"})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"step": 0, "best": True}, "only one of"),
        ({"export": "a", "kept": "b"}, "only one of"),
        ({"kept": "a", "stage": 0}, "name alone"),
        ({"export": "a", "stage": 0}, "name alone"),
        ({"step": -1}, "not a step"),
        ({"step": True}, "not a step"),
        ({"stage": 1.5}, "not a stage"),
        ({"best": "false"}, "True or False"),
        ({"export": True}, "not a name"),
        ({"kept": "a/b"}, "cannot name"),
    ],
)
def test_what_is_contradictory_or_malformed_is_refused(fields, words):
    with pytest.raises(ConfigurationError, match=words):
        Selector(**fields)
