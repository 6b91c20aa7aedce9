"""Tests of 3D Slicer's real MONAI Label plugin against the real server. Run them with `./setup.sh slicer`."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

from renalkit.imaging.geometry import find_nonzero_indices
from tests.helpers import compute_dice, load_voxels, reorder_axes, save_image
from tests.support.label_server import paint_with_brush, run_label_server

SLICER_PYTHON = os.environ.get("RENALKIT_SLICER_PYTHON")
PLUGIN_DIRECTORY = Path(sys.prefix, "monailabel", "plugins", "slicer", "MONAILabel")
RIGHT_SEGMENT = "right kidney"
FOREGROUND_SEGMENT = "foreground_scribbles"
pytestmark = pytest.mark.skipif(not SLICER_PYTHON, reason="slicer-core is over 1 GB; ./setup.sh slicer installs it")


@pytest.fixture(scope="module")
def studies_directory(tmp_path_factory, ct):
    directory, sheared_affine = tmp_path_factory.mktemp("studies"), ct.scan.affine.copy()
    save_image(directory / "ct.nii.gz", ct.scan)
    sheared_affine[1, 2] += 1.4
    tilted_image = nibabel.Nifti1Image(ct.scan.voxels, sheared_affine)
    tilted_image.header.set_qform(ct.scan.affine, 1)
    tilted_image.to_filename(directory / "tilted.nii.gz")
    return directory


@pytest.fixture(scope="module")
def run_slicer(studies_directory):
    with run_label_server(studies_directory) as (url, _):

        def run_steps(*steps):
            """Run `steps` in the plugin and return the right and left kidney masks after each step."""
            job_path = studies_directory / "steps.pickle"
            job_path.write_bytes(pickle.dumps(steps))
            process = subprocess.run(
                [SLICER_PYTHON, Path(__file__).with_name("drive.py"), PLUGIN_DIRECTORY, url, job_path],
                capture_output=True,
                text=True,
            )
            assert process.returncode == 0, process.stderr
            return pickle.loads(job_path.read_bytes())

        run_steps.open_ct_step = ("open", str(studies_directory / "ct.nii.gz"), "ct")
        yield run_steps


def test_plugin_stroke_with_default_brush_only_adds_voxels(run_slicer, ct):
    kidney_indices = find_nonzero_indices(ct.label.voxels == 1)
    centre_mm = ct.scan.grid.to_world(
        kidney_indices[kidney_indices[:, 2] == kidney_indices[:, 2].max() - 3].mean(axis=0)
    )
    stroke = paint_with_brush(ct.scan.grid, centre_mm + np.outer(range(-8, 9), [1, 0, 0]))
    _, (automatic_mask, _), _, (updated_mask, _) = run_slicer(
        run_slicer.open_ct_step, ("segment",), ("draw", FOREGROUND_SEGMENT, stroke), ("update", RIGHT_SEGMENT)
    )
    assert updated_mask[automatic_mask].all()
    assert updated_mask.sum() < 1.02 * automatic_mask.sum()


def test_plugin_update_accepts_default_brush_outline_and_preserves_manual_edit(run_slicer, ct):
    outline_scribble = paint_with_brush(
        ct.scan.grid, ct.scan.grid.to_world(find_nonzero_indices(ct.outline.voxels == 1))
    )
    outline_steps = (run_slicer.open_ct_step, ("draw", FOREGROUND_SEGMENT, outline_scribble), ("update", RIGHT_SEGMENT))
    outlined_mask = run_slicer(*outline_steps)[-1][0]
    assert compute_dice(outlined_mask, ct.label.voxels == 1) > 0.92
    edited_mask = outlined_mask & (
        np.arange(outlined_mask.shape[2]) < find_nonzero_indices(outlined_mask)[:, 2].max() - 3
    )
    assert np.array_equal(
        run_slicer(*outline_steps, ("draw", RIGHT_SEGMENT, edited_mask), ("update", RIGHT_SEGMENT))[-1][0], edited_mask
    )


def test_plugin_submit_stores_both_kidneys_in_any_segment_order(run_slicer, studies_directory, ct):
    scribble_step = ("draw", FOREGROUND_SEGMENT, np.zeros(ct.scan.grid.shape, bool))
    patient_step = ("state", {"age_years": "40", "height_m": "1.8", "typical": ["yes"]})
    right_mask, left_mask = run_slicer(
        run_slicer.open_ct_step,
        patient_step,
        ("segment",),
        scribble_step,
        ("delete", RIGHT_SEGMENT),
        ("segment",),
        ("submit",),
    )[-1]
    assert np.array_equal(load_voxels(studies_directory / "labels" / "final" / "ct.nii.gz"), right_mask + 2 * left_mask)
    assert '"mayo_class": "1' in (studies_directory / ".renalkit" / "results" / "ct" / "report.json").read_text()


def test_plugin_aligns_and_submits_mask_of_tilted_scan(run_slicer, studies_directory, ct):
    right_mask, left_mask = run_slicer(
        ("open", str(studies_directory / "tilted.nii.gz"), "tilted"), ("segment",), ("submit",)
    )[-1]
    assert compute_dice(right_mask, ct.label.voxels == 1) > 0.92
    assert np.array_equal(
        load_voxels(studies_directory / "labels" / "final" / "tilted.nii.gz"), right_mask + 2 * left_mask
    )


@pytest.mark.parametrize(
    ("name", "expected_study_id"), [("5: ABD/PEL W CONTRAST", "5_ABD_PEL_W_CONTRAST"), ("tilted", "tilted_2")]
)
def test_plugin_uploads_local_scan_under_any_name(run_slicer, studies_directory, tmp_path, ct, name, expected_study_id):
    scan, label = (reorder_axes(image, (1, 0, 2), (1, -1, 1)) for image in (ct.scan, ct.label))
    right_mask, _ = run_slicer(
        ("open by hand", str(save_image(tmp_path / "a.nii.gz", scan)), name), ("segment",), ("submit",)
    )[-1]
    assert compute_dice(right_mask, label.voxels == 1) > 0.92
    assert (studies_directory / "labels" / "final" / f"{expected_study_id}.nii.gz").is_file()
