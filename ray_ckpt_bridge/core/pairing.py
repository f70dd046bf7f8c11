"""Which node keeps the second copy of each node's files."""

from collections import Counter
from collections.abc import Collection, Mapping


def pair(zones: Mapping[str, str], draining: Collection[str] = ()) -> dict[str, str]:
    """For each node that can have one: another that is not draining, in its own zone if possible, and least loaded."""
    nodes, load, partners = [*zones], Counter[str](), {}
    for index, node in enumerate(nodes):
        if others := [each for each in nodes[index + 1 :] + nodes[:index] if each not in draining]:
            partners[node] = min(others, key=lambda each: (zones[each] != zones[node], load[each]))
            load[partners[node]] += 1
    return partners
