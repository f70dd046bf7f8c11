import pytest
import torch

from ray_ckpt_bridge.state.tracking import tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_the_digest_for_accelerators_sees_any_one_value_and_any_move(dtype):
    values = (torch.arange(200_001) % 251).to(dtype)[1:]
    changed = [values.roll(1), values.roll(4093 * 8), values.view(400, 500).t()]
    for place in (0, 70_001, len(values) - 1):
        changed.append(values.clone())
        changed[-1][place] += 8
    assert tensors.folded(values) == tensors.folded(values.clone())
    assert len({tensors.folded(each) for each in [values, *changed]}) == len(changed) + 1
