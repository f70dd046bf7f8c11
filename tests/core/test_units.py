import math
from datetime import timedelta

import pytest

from ray_ckpt_bridge import ConfigurationError
from ray_ckpt_bridge.core.units import human_size, seconds, some


@pytest.mark.parametrize("value", ["90s", " 1.5 MIN ", "1m30s", "0h 1minute 30 secs", "90", 90, timedelta(seconds=90)])
def test_durations(value):
    assert seconds(value, "timeout") == 90


@pytest.mark.parametrize(
    "value", ["", "soon", "5ms", "-1s", "0s", 0, True, None, math.nan, math.inf, 10**20, timedelta(0)]
)
def test_bad_durations(value):
    with pytest.raises(ConfigurationError, match=r'timeout=.*"15min"'):
        seconds(value, "timeout")


@pytest.mark.parametrize("value", [500, "500"])
def test_a_bare_number_could_be_steps(value):
    with pytest.raises(ConfigurationError, match="with a unit"):
        seconds(value, "save_every", bare_number=False)


def test_sizes_and_lists():
    sizes = [0, 999, 1000, 999_999, 1_500_000_000, 2 * 10**15]
    assert list(map(human_size, sizes)) == ["0 B", "999 B", "1.0 kB", "1.0 MB", "1.5 GB", "2000.0 TB"]
    assert (some(range(2), 2), some(range(5), 2)) == ("0, 1", "0, 1 and 3 more")
