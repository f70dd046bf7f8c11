"""The checksums that manifests hold, and the samples by which ranks compare their replicas."""

import pytest
import torch

from ray_ckpt_bridge.state.tracking import tensors

ROW = 4093 * 8
STORED = {
    7: -4356853369334416493,
    8: 8916250841432831277,
    9: -2829395121390734506,
    ROW - 1: 1936772674980878858,
    ROW: 732390034362901336,
    ROW + 3: -1682791778148868931,
    3 * ROW + 17: 830765012259591779,
}


def of_many_kinds():
    """More of one kind than are read at once, between others."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape):
        return torch.rand(shape, generator=generator) + 1

    found = {size: values(size) for size in range(1, 20_000, 211)}
    found |= {"odd offset": values(9001).bfloat16()[1:], "transposed": values(3, 50).T, "scalar": values()}
    found |= {"counts": torch.arange(5000), "8 bits": values(77).to(torch.float8_e4m3fn), "mask": values(9) > 1.5}
    return found | {"sparse": values(4, 4).to_sparse(), "empty": values(0, 3), "last": values(2, 5)}


def test_checksums_are_those_that_stored_manifests_hold():
    assert tensors.checksums({size: (torch.arange(size) * 7919 % 251).byte() for size in STORED}) == STORED


@pytest.mark.parametrize("read", [tensors.checksums, tensors.samples])
def test_a_tensors_result_does_not_depend_on_those_read_with_it(read):
    found = of_many_kinds()
    together = read(found)
    assert together == {name: read({name: each})[name] for name, each in found.items()}
    assert len({*together.values()}) == len(found)


@pytest.mark.parametrize("at", [0, ROW // 4 - 1, ROW // 4, -2, -1])
def test_a_checksum_changes_with_any_one_value(at):
    first = torch.rand(ROW // 4 + 5)
    (second := first.clone())[at] += 1
    assert len({*tensors.checksums({0: first, 1: second}).values()}) == 2


def test_a_sample_is_small_and_reaches_the_end():
    first = torch.zeros(1_000_000)
    (second := first.clone())[-1000:] = 1
    found = tensors.samples({0: first, 1: second})
    assert found[0] != found[1] and len(found[0]) < 5000
