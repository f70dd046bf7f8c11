"""What asks for a save."""

import time
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from ray_ckpt_bridge.cluster.group import Group
from ray_ckpt_bridge.cluster.hosts.host import Notice
from ray_ckpt_bridge.engine.triggers import Triggers


@pytest.mark.parametrize(("duration", "warned"), [(5, False), (500, True)])
def test_a_notice_asks_for_one_save_and_a_slow_save_is_warned_of(caplog, duration, warned):
    worker = SimpleNamespace(notice=lambda: Notice(["node"], time.time() + 60))
    saver = SimpleNamespace(pending=True, landed=False, duration=duration)
    pacer = Triggers(worker, Group(HashStore(), "test", 0, 1, 5), saver, None)

    assert [pacer.due().save for _ in range(3)] == [True, False, False]
    assert ("longer than the grace period" in caplog.text) == warned
