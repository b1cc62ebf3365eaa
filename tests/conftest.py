import contextlib
import os
import signal

import pytest
from hypothesis import settings
from support import Shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The tests start hundreds of processes, each of which would compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell starts its background jobs deaf to Ctrl-C, which those processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture(scope="session")
def dummy_port(tmp_path_factory):
    """One dummy server for all the tests that only need some actions."""
    with contextlib.closing(Shell(tmp_path_factory.mktemp("dummy"))) as shell:
        yield shell.server().port
