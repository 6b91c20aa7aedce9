import gc
import os
import pickle
import shutil
from pathlib import Path

import hypothesis
import pytest
from filelock import FileLock

import renalkit
from renalkit.simulate.dce.protocol import DceProtocol, KidneyPhysiology
from tests.helpers import PATIENT, save_image, simulate_polycystic_t2
from tests.support.browser import launch_chromium
from tests.support.memoisation import memoise_networks_and_motion

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, because MONAI's objects make each full pass take 0.6 s."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _memoise_pure_functions():
    with pytest.MonkeyPatch.context() as monkeypatch:
        memoise_networks_and_motion(monkeypatch)
        yield


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("RENALKIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the real data is absent; RENALKIT_DATA names its directory")
    return directory


@pytest.fixture(scope="session")
def compute_once(tmp_path_factory):
    """A function that returns `compute()`, which only the first pytest-xdist worker to ask for `name` evaluates."""

    def load_or_compute(name, compute):
        if "PYTEST_XDIST_WORKER" not in os.environ:
            return compute()
        path = tmp_path_factory.getbasetemp().parent / f"{name}.pickle"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    return load_or_compute


@pytest.fixture(scope="session")
def ct():
    return renalkit.simulate_ct(41, spacing_mm=2.0)


@pytest.fixture(scope="session")
def dce(compute_once):
    protocol = DceProtocol(
        right=KidneyPhysiology(0.4), left=KidneyPhysiology(0.15, rim_mm=8), pixel_mm=2.2, slice_mm=3.5, duration_s=200
    )
    return compute_once("dce", lambda: renalkit.simulate_dce(42, protocol))


@pytest.fixture(scope="session")
def files(tmp_path_factory, ct, dce):
    """The paths of ct, ct_label, outline, dce and dce_label, as .nii.gz."""
    directory = tmp_path_factory.mktemp("files")
    images = {"ct": ct.scan, "ct_label": ct.label, "outline": ct.outline, "dce": dce.series, "dce_label": dce.label}
    return {name: save_image(directory / f"{name}.nii.gz", image) for name, image in images.items()}


@pytest.fixture(scope="session")
def ct_result(ct):
    return renalkit.segment_ct(ct.scan, ct.outline)


@pytest.fixture(scope="session")
def dce_result(dce):
    return renalkit.segment_dce(dce.series)


@pytest.fixture(scope="session")
def polycystic_mri(compute_once):
    """A coronal T2 scan, and its result with no outline."""
    case = compute_once("polycystic_t2", lambda: simulate_polycystic_t2(47))
    return case, renalkit.segment(case.scan, **PATIENT)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def tabs(browser):
    """A function that opens a tab. The test fails if a script in any tab throws."""
    context, errors = browser.new_context(viewport={"width": 1400, "height": 850}), []
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page
    context.close()
    assert not errors
