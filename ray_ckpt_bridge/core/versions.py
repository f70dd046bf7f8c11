"""Mixes of library versions that are known to go wrong."""

from collections.abc import Mapping
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

LIBRARIES = ("ray-ckpt-bridge", "ray", "transformers", "torch", "accelerate", "deepspeed", "peft", "trl")


class Mix(NamedTuple):
    versions: dict[str, str]  # all of these must hold
    problem: str
    remedy: str
    fatal: bool = False  # whether no job can both save and resume on it

    def applies_to(self, installed: Mapping[str, str]) -> bool:
        try:
            return all(
                name in installed and Version(installed[name]).base_version in SpecifierSet(wanted)
                for name, wanted in self.versions.items()
            )
        except InvalidVersion:  # nothing is known of such a build
            return False

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


NO_META_LOAD = Mix(
    {"torch": "<2.0.1", "transformers": ">=4.36"},
    "Under ZeRO-3, ranks above 0 cannot load .bin weights: Transformers maps them to a device that this torch "
    "cannot load to.",
    "Install torch 2.0.1 or newer, or store the weights as safetensors.",
)
DELETES_OTHER_NODES = Mix(
    {"transformers": "==4.38.*"},
    "Transformers 4.38 deletes the files of every node but the first before a callback can see them.",
    "Call ray_ckpt_bridge.prepare_trainer(trainer), or install Transformers 4.39 or newer.",
)
EVERY_RANK_RENAMES = Mix(
    {"transformers": "==4.36.0"},
    "In Transformers 4.36.0, ranks that share a disk rename a checkpoint's folder while others still write to it.",
    "Call ray_ckpt_bridge.prepare_trainer(trainer), or install Transformers 4.36.2 or newer.",
)
LOSES_AN_ADAPTER = Mix(  # not among the KNOWN, as it harms only FSDP1
    {"peft": ">=0.20"},
    "Under FSDP1, this PEFT loads no saved adapter, so a resume or load_best_model_at_end would go on without it.",
    "Call ray_ckpt_bridge.prepare_trainer(trainer), or use FSDP2.",
)
KNOWN = (
    Mix({"ray": "<2.9.3"}, "This Ray is older than 2.9.3.", "Upgrade Ray.", fatal=True),
    Mix({"transformers": "<4.25.1"}, "This Transformers is older than 4.25.1.", "Upgrade Transformers.", fatal=True),
    Mix(
        {"transformers": ">=4.52", "torch": "<2.6"},
        "This Transformers refuses to read optimizer state with a torch older than 2.6, so no run could resume.",
        "Install torch 2.6 or newer, or Transformers 4.51 or older.",
        fatal=True,
    ),
    Mix(
        {"transformers": "<4.47", "torch": ">=2.6"},
        "This Transformers cannot read its own random-state files with torch 2.6 or newer.",
        "Resume through ray_ckpt_bridge.prepare_trainer(trainer), or install Transformers 4.47 or newer.",
    ),
    Mix(
        {"ray": "<2.58"},
        "This Ray does not tell Train workers of a preemption, so an eviction costs the steps since the last save.",
        "Install Ray 2.58 or newer, or save more often with save_every=.",
    ),
    NO_META_LOAD,
    DELETES_OTHER_NODES,
    EVERY_RANK_RENAMES,
)


def bad_mixes(installed: Mapping[str, str]) -> list[Mix]:
    return [mix for mix in KNOWN if mix.applies_to(installed)]
