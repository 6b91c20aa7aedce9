from pathlib import Path

import pytest

from tests.support.analytic_phantom import write_phantoms


@pytest.fixture(scope="session")
def stored():
    """The directory of files that release 0.2.0 wrote. Its README says how."""
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The paths of the scans that those files were computed from, by stem."""
    return write_phantoms(tmp_path_factory.mktemp("phantoms"))
