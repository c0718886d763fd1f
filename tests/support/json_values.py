"""What the property tests share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def cut_to(released, value):
    """`value` without the keys that have been added since, which a version allows."""
    if isinstance(released, dict) and isinstance(value, dict):
        return {key: cut_to(released[key], item) for key, item in value.items() if key in released}
    if isinstance(released, list) and isinstance(value, list) and len(released) == len(value):
        return [*map(cut_to, released, value)]
    return value
