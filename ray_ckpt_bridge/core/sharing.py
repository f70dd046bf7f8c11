"""Who fetches each block of a download, so that it leaves the store at most once."""

import re
from collections.abc import Mapping, Sequence

NEEDED, HELD, NEITHER = "n", "h", "."
Step = tuple[int | None, bool, bool]  # the giver, or None for the store; whether it fetches first; whether to pass on


def plan(lengths: Sequence[int], blocks: Mapping[int, str]) -> dict[int, list[Step]]:
    """For each node, a step for each block that it needs. `blocks` has a letter for each node and block.

    One of the nodes that need a block fetches it, from a node that holds it or else from the store, and the others
    take it from that one. So a node that holds everything sends it once, however many need it.
    """
    needers: list[list[int]] = [[] for _ in lengths]
    holders: list[list[int]] = [[] for _ in lengths]
    for node, letters in blocks.items():
        for found in re.finditer(f"[{NEEDED}{HELD}]", letters):
            (needers if found[0] == NEEDED else holders)[found.start()].append(node)

    steps: dict[int, list[Step]] = {node: [] for node in blocks}
    taken, given = dict.fromkeys(blocks, 0), dict.fromkeys(blocks, 0)
    for length, needing, holding in zip(lengths, needers, holders, strict=True):
        if not needing:
            continue
        first, giver = min(needing, key=taken.__getitem__), min(holding, key=given.__getitem__, default=None)
        taken[first] += length
        if giver is not None:
            given[giver] += length
        for node in needing:
            steps[node].append((giver, False, len(needing) > 1) if node == first else (first, True, False))
    return steps
