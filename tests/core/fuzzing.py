"""JSON documents that are almost right."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=250, suppress_health_check=HealthCheck)
_ODD = st.sampled_from([None, True, -1, 0, 2, 10**400, "", "nan", "../x", "\ud800", [], {}, [[]], [{}]])
_VALUES = _ODD | st.floats() | st.text(max_size=5) | st.lists(_ODD, max_size=2)


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def mutations(draw, document):
    """The document with a few values replaced or removed, at any depth."""
    holder = [copy.deepcopy(document)]
    for _ in range(draw(st.integers(1, 3))):
        parent, key = draw(st.sampled_from(list(_places(holder))[::-1]))
        if parent is not holder and draw(st.integers(0, 3)) == 3:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(draw(_VALUES))
    return holder[0]
