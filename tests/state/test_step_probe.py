import numpy
import torch

from ray_ckpt_bridge.state.step_probe import StepProbe


def digest(batch):
    probe = StepProbe([], [])
    probe.see_batch(batch)
    return probe.end_step().data


def test_a_batch_is_known_by_its_values_and_not_by_where_they_lie():
    assert digest({"a": torch.arange(6).view(2, 3).T, "b": object()}) == digest(
        {"b": object(), "a": torch.tensor([[0, 3], [1, 4], [2, 5]])}
    )
    batches = [
        torch.zeros(2),
        torch.zeros(1, 2),
        torch.zeros(2, dtype=torch.int32),
        torch.tensor([0.0, 1e-30]),
        torch.tensor(1, dtype=torch.bfloat16),
        torch.tensor(2, dtype=torch.bfloat16),
        torch.ones(2, 3, dtype=torch.bfloat16).T,
        torch.zeros(2, 3, dtype=torch.bfloat16).T,
        torch.tensor([1j]).conj(),
        torch.tensor([2j]).conj(),
        torch.tensor([1j]).conj().imag,
        torch.tensor([2j]).conj().imag,
        torch.zeros(0),
        torch.full((1, 5), 7.0)[:, 0],
        torch.full((1, 5), 8.0)[:, 0],
        torch.ones(9).to_sparse(),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        numpy.zeros(3),
        numpy.array(["a", None]),
        numpy.array(["b", None]),
        [{"prompt": "a"}],
        [{"prompt": "b"}],
        [[1], [2]],
        [[1, 2]],
    ]
    assert len(set(map(digest, batches))) == len(batches)
