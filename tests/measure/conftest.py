import pytest

from renalkit.measure.curves import read_cases, read_curves
from renalkit.measure.gfr import estimate_gfr


@pytest.fixture(scope="session")
def real_renograms(real_data):
    """The curves of each real renogram, paired with their GFR estimate."""
    directory = real_data / "renography"
    all_curves = [read_curves(case, directory) for case in read_cases(directory / "cases.csv")]
    return [(curves, estimate_gfr(curves)) for curves in all_curves]
