import pytest
from stack_programs import running


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The shipped stack with no overlay. A file that needs another one defines its own `stack`."""
    with running(tmp_path_factory.mktemp("stack")) as stack:
        yield stack
