"""The tuning of the interval between snapshots, and the choice of their second nodes."""

import random
from itertools import pairwise

import pytest

from ray_ckpt_bridge import ConfigurationError, RayTrainReportCallback
from ray_ckpt_bridge.core.interval import Interval
from ray_ckpt_bridge.core.pairing import pair


def simulate(step, pause, slowed=0.0, background=0.0, noise=0.0, fixed=None):
    """Steps take `slowed` longer, as a share, for `background` seconds. Gives the starts, and the share lost."""
    interval, draws, now, busy_until, lost, starts = Interval(fixed), random.Random(0), 0.0, 0.0, 0.0, []
    while len(starts) < 60:
        extra = step * slowed * (now < busy_until)
        now, lost = now + step * (1 + draws.uniform(-noise, noise)) + extra, lost + extra
        interval.step_ended(now, is_running=now < busy_until, is_uploading=False)
        if now >= busy_until and interval.is_due(now):
            starts.append(now)
            interval.began(now, pause)
            now, lost, busy_until = now + pause, lost + pause, now + pause + background
    return starts, lost / now


@pytest.mark.parametrize(
    "job", [(1, 0.07), (0.05, 0.3, 0.5, 2), (1, 0.2, 0.3, 10, 0.05), (20, 1.5, 0.02, 60, 0.02)], ids=str
)
def test_snapshots_cost_between_half_a_percent_and_one_also_where_they_slow_the_steps(job):
    starts, share = simulate(*job)
    assert 0.005 < share <= 0.01 and starts[0] <= max(7.1, 4.2 * job[0])


def test_a_duration_is_kept_whatever_it_costs():
    starts, _ = simulate(1, 5, fixed=30)
    assert {round(after - before) for before, after in pairwise(starts)} == {30}


def test_an_evaluation_is_not_counted_as_a_snapshots_cost():
    interval = Interval(None)
    for now in range(6):
        interval.step_ended(now, is_running=False, is_uploading=False)
    interval.began(5, 0.1)
    interval.disturb()
    interval.step_ended(500, is_running=False, is_uploading=False)
    assert interval.seconds < 20


def test_a_copy_goes_to_the_same_zone_and_never_to_a_draining_node():
    zones = {"a": "east", "b": "west", "c": "east", "d": "west", "e": "north"}
    assert pair(zones) == {"a": "c", "b": "d", "c": "a", "d": "b", "e": "a"}
    assert pair(zones, draining="acd") == {"a": "b", "b": "e", "c": "e", "d": "b", "e": "b"}
    assert pair({"a": ""}) == pair(zones, draining="abcde") == {}


@pytest.mark.parametrize(("given", "meant"), [(" Auto", "auto"), ("2 MIN", 120), (None, None)])
def test_the_option_as_people_type_it(given, meant):
    assert RayTrainReportCallback(snapshot_every=given)._options.snapshot_every == meant


@pytest.mark.parametrize("given", [30, True, False, "off", "0s"])
def test_anything_else_is_refused_with_the_choices(given):
    with pytest.raises(ConfigurationError, match=r"snapshot_every=.*None takes no snapshots"):
        RayTrainReportCallback(snapshot_every=given)
