import pytest

from ray_ckpt_bridge.core import versions

GOOD = {"ray": "2.61.0", "transformers": "4.57.6", "torch": "2.9.0+cu128"}


@pytest.mark.parametrize(
    ("installed", "problems"),
    [
        ({}, []),
        ({"torch": "2.6.0a0+git1234", "ray": "3.0.0.dev0"}, []),
        ({"torch": "a local build"}, []),
        ({"torch": "2.5.1+cpu"}, [("refuses to read optimizer state", True)]),
        ({"ray": "2.9.2"}, [("older than 2.9.3", True), ("preemption", False)]),
        ({"transformers": "4.38.2", "torch": "2.2.0"}, [("deletes the files", False)]),
        ({"transformers": "4.36.0"}, [("random-state", False), ("rename", False)]),
        ({"transformers": "4.36.2", "torch": "2.0.0"}, [("ZeRO-3", False)]),
    ],
)
def test_bad_mixes(installed, problems):
    found = versions.bad_mixes(GOOD | installed)
    for mix, (words, fatal) in zip(found, problems, strict=True):
        assert (words in str(mix), mix.fatal) == (True, fatal)


def test_what_is_not_installed_is_no_problem():
    assert versions.bad_mixes({"transformers": "4.57.6"}) == []
