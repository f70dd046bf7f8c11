"""What asks for a save."""

import time
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from ray_ckpt_bridge.cluster.group import Group
from ray_ckpt_bridge.cluster.hosts.host import Notice
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import Run
from ray_ckpt_bridge.engine.triggers import Triggers


@pytest.mark.parametrize(("duration", "warned"), [(5, False), (500, True)])
def test_a_notice_asks_for_one_save_and_a_slow_save_is_warned_of(tmp_path, caplog, duration, warned):
    run = Run(LocalHost(tmp_path))
    run.host.notice = lambda: Notice(["node"], time.time() + 60)
    background = SimpleNamespace(pending=True, has_ended=False, duration=duration)
    triggers = Triggers(run, Group(HashStore(), "test", 0, 1, 5), background, None)

    assert triggers.due()
    triggers.saved(last=False)
    assert not triggers.due()
    assert ("longer than the grace period" in caplog.text) == warned
