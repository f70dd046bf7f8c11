import pytest

from ray_ckpt_bridge import IncompleteCheckpointError, ResumeError
from ray_ckpt_bridge.core import layouts
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.core.plan import assign

COMMON = ["trainer_state.json", "rng_state_0.pth", "rng_state_1.pth"]
OPTIM = [f"global_step5/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
MODEL = [f"global_step5/zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in (0, 1)]
SPLIT = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
DISTCP = [
    f"{a}/{b}" for a in ("pytorch_model_fsdp_0", "optimizer_0") for b in (".metadata", "__0_0.distcp", "__1_0.distcp")
]
WHOLE = [
    ("ddp", [*COMMON, "optimizer.pt", "scheduler.pt", "model.safetensors"]),
    ("ddp", [*COMMON, "optimizer.pt", "scheduler.pt", "pytorch_model.bin"]),
    ("ddp", [*COMMON, "optimizer.pt", "scheduler.pt", "adapter_model.safetensors"]),
    ("ddp", [*COMMON, "optimizer.pt", "scheduler.pt", *SPLIT]),
    ("zero2", [*COMMON, "latest", *OPTIM, "global_step5/mp_rank_00_model_states.pt"]),
    ("zero3", [*COMMON, "latest", *OPTIM, *MODEL]),
    ("fsdp-full", [*COMMON, "pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt"]),
    ("fsdp-sharded", [*COMMON, "scheduler.pt", *DISTCP]),
]


@pytest.mark.parametrize(("layout", "paths"), WHOLE)
def test_a_layout_needs_every_one_of_its_files(layout, paths):
    assert layouts.detect(paths) == layout
    assert layouts.missing_files([*paths, "README.md"], layout, 2) == []
    assert "rng_state_2.pth" in layouts.missing_files(paths, layout, 3)
    for gone in paths:
        assert len(layouts.missing_files(set(paths) - {gone}, layout, 2)) == 1, gone


def test_a_lone_rank_has_no_number():
    assert layouts.missing_files(WHOLE[0][1], "ddp", 1) == ["rng_state.pth"]


def test_weights_alone_are_whole():
    assert layouts.missing_files(["trainer_state.json", *SPLIT], "ddp", 2, weights_only=True) == []
    assert layouts.missing_files(["trainer_state.json"], "ddp", 2, weights_only=True) == ["the model's weights"]


def test_an_unknown_layout_needs_only_the_state():
    assert layouts.missing_files([], "unknown", 8) == ["trainer_state.json"]


def test_who_reads_what():
    zero3, sharded = WHOLE[5][1], WHOLE[7][1]
    assert set(zero3) - set(layouts.for_ranks(zero3, "zero3", [1])) == {OPTIM[0], MODEL[0]}
    assert layouts.for_ranks(sharded, "fsdp-sharded", [1]) == sharded
    assert layouts.for_inference([*WHOLE[3][1], "config.json"]) == ["trainer_state.json", *SPLIT, "config.json"]
    assert layouts.weight_shards(sharded) == DISTCP[:3]
    assert layouts.weight_shards(zero3) == ["latest", *OPTIM, *MODEL]
    assert layouts.weight_shards([*zero3, "model.safetensors"]) == []


def test_each_file_has_one_uploader():
    listings = {
        2: {"trainer_state.json": 11, "rng_state_2.pth": 1, "rng_state_3.pth": 1, "only_here": 1, "rng_state_9.pth": 1},
        0: {"trainer_state.json": 10, "rng_state_0.pth": 1, "rng_state_1.pth": 1, "rng_state_4.pth": 1},
    }
    assert assign(listings, [0, 0, 2, 2, 4]) == {
        **{f"rng_state_{rank}.pth": rank for rank in range(4)},
        "rng_state_4.pth": 0,  # its owner cannot see it
        "rng_state_9.pth": 2,
        "trainer_state.json": 0,
        "only_here": 2,
    }


def test_conflicting_shards_are_an_error():
    assert assign({0: {OPTIM[1]: 5}, 1: {OPTIM[1]: 5}}, [0, 1]) == {OPTIM[1]: 1}
    with pytest.raises(IncompleteCheckpointError, match=r"ranks \[0, 1\].*only rank 1"):
        assign({0: {OPTIM[1]: 5}, 1: {OPTIM[1]: 6}}, [0, 1])


DDP, ALL = WHOLE[0][1], ("weights", "optimizer", "random")


def stored(paths, without=(), add=(), layout="ddp", own_way=()):
    draft = Manifest(1, layout=layout, world_size=2, resumable=True)
    manifest = layouts.require_whole(draft, {*paths, *add} - set(without), own_way=own_way)
    return manifest.layout, manifest.resumable


def test_an_override_may_rename_its_own_files():
    assert stored(DDP, own_way=ALL) == ("ddp", True)
    assert stored(DDP, ["model.safetensors"], ["part0.tensors"], own_way=["weights"]) == ("unknown", True)
    assert stored(DDP, ["optimizer.pt", "scheduler.pt"], ["adam.state"], own_way=["optimizer"]) == ("unknown", True)
    assert stored(DDP, COMMON[1:], own_way=["random"]) == ("unknown", True)
    assert stored(DDP, ["optimizer.pt", "scheduler.pt"], own_way=["optimizer"]) == ("unknown", False)


@pytest.mark.parametrize(
    ("paths", "gone", "changes"),
    [
        (DDP, ["model.safetensors"], {"own_way": ALL, "add": ["tokenizer.model", "README.md", "training_args.bin"]}),
        (DDP, ["model.safetensors"], {"own_way": ["optimizer"], "add": ["part0.tensors"]}),
        (DDP, ["optimizer.pt"], {"own_way": ["weights"]}),
        (DDP, ["rng_state_1.pth"], {"own_way": ALL, "add": ["other.pt"]}),
        (WHOLE[3][1], SPLIT[:1], {"own_way": ALL, "add": ["other.pt"]}),
        (WHOLE[4][1], OPTIM[1:], {"own_way": ALL, "layout": "zero2"}),
        (WHOLE[7][1], DISTCP[2:3], {"own_way": ALL, "layout": "fsdp-sharded"}),
        (WHOLE[7][1], DISTCP, {"own_way": ALL, "layout": "fsdp-sharded"}),
        (DDP, ["model.safetensors"], {"layout": "unknown"}),
        (DDP, ["rng_state_1.pth"], {"layout": "unknown"}),
    ],
)
def test_nothing_excuses_a_checkpoint_without_weights_or_without_one_ranks_files(paths, gone, changes):
    assert stored(paths, **changes)
    with pytest.raises(IncompleteCheckpointError, match="no rank has"):
        stored(paths, gone, **changes)


def test_deepspeeds_scripts_are_no_part_of_the_weights():
    assert layouts.for_inference(["zero_to_fp32.py", "zero_to_torch.py", "modeling.py"]) == ["modeling.py"]


def test_each_ranks_extra_state_is_required_is_training_state_and_stands_in_for_nothing():
    draft = Manifest(step=4, world_size=2, layout="zero3", state={"ranks": [{}, {}], layouts.EXTRA_STATE: True})
    files = [f"_state/rank_{rank}.pt" for rank in range(3)]
    assert layouts.require_extra_state(draft, [*files[:2], "optimizer.pt"]) == ["optimizer.pt"]
    with pytest.raises(IncompleteCheckpointError, match=r"rank_1\.pt"):
        layouts.require_extra_state(draft, files[:1])
    assert layouts.for_inference(files) == []
    assert layouts.for_ranks(files, "zero3", [2]) == [files[0], files[2]]


def _zero(*kinds):
    return [f"checkpoint/zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in (0, 1) for kind in kinds]


LIGHTNING_FOLDERS = {
    "lightning-ddp": [],
    "lightning-fsdp-full": [],
    "lightning-fsdp-sharded": ["meta.pt", ".metadata", "__0_0.distcp", "__1_0.distcp"],
    "lightning-zero0": ["latest", "checkpoint/mp_rank_00_model_states.pt"],
    "lightning-zero2": ["latest", "checkpoint/mp_rank_00_model_states.pt", *_zero("optim")],
    "lightning-zero3": ["latest", *_zero("optim", "model")],
}


def lightning_files(layout):
    inside = [f"checkpoint.ckpt/{path}" for path in LIGHTNING_FOLDERS[layout]]
    return [*(inside or ["checkpoint.ckpt"]), "_state/rank_0.pt", "_state/rank_1.pt"]


@pytest.mark.parametrize("layout", LIGHTNING_FOLDERS)
def test_a_lightning_checkpoint_needs_every_one_of_its_files(layout):
    draft, paths = Manifest(1, world_size=2, layout=layout), lightning_files(layout)
    assert layouts.require_lightning(draft, paths) == draft
    for lost in paths:
        with pytest.raises(IncompleteCheckpointError):
            layouts.require_lightning(draft, {*paths} - {lost})


def test_a_lightning_rank_uploads_and_reads_its_own_shards():
    paths = lightning_files("lightning-zero3")
    assert [layouts.owner(path) for path in paths] == [None, 0, 0, 1, 1, 0, 1]
    assert [layouts.owner(path) for path in layouts.for_ranks(paths, "lightning-zero3", [1])] == [None, 1, 1, 0, 1]


@pytest.mark.parametrize("other", ["unknown", "ddp", "loop", "lightning-fsdp-full"])
def test_lightning_resumes_no_other_layout(other):
    with pytest.raises(ResumeError):
        layouts.refuse_another_layout(Manifest(1, layout=other), Manifest(0, layout="lightning-ddp"), "uri")
