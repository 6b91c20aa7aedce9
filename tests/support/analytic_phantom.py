"""An abdomen of ellipsoids, which the fixtures of tests/format_1 and tests/format_2 were computed from.

Those fixtures hold digests of these scans, so no voxel may change. All arithmetic is on integers, which makes the scans
identical on every platform. The module does not import renalkit, so that it also runs with earlier releases.
"""

import json

import nibabel
import numpy as np

SPACING_MM = (4, 4, 5)
ORIGIN_MM = (-160, -116, -100)
# The RAS coordinates of each voxel.
COORDINATES_MM = np.moveaxis(np.indices((80, 58, 40), np.int64), 0, -1) * SPACING_MM + ORIGIN_MM
# The index of the axial slice that is outlined.
OUTLINE_SLICE_INDEX = 19
FRAME_STEP_S = 10
# The enhancement in each frame of the DCE series.
AORTA_CURVE = (0, 0, 0, 0, 900, 500, 380, 340, 310, 290, 270, 260, 250, 240, 230, 220, 215, 210)
KIDNEY_CURVE = (0, 0, 0, 0, 120, 380, 330, 340, 360, 375, 385, 390, 390, 385, 380, 375, 370, 365)


def make_ellipsoid(centre_mm, radii_mm):
    return (((COORDINATES_MM - centre_mm) * 100 // radii_mm) ** 2).sum(axis=-1) <= 100**2


def make_aorta_mask():
    return make_ellipsoid((-8, 4, 0), (11, 11, 999))


def make_label(size_offset_mm=0):
    """Return the kidneys, with 1 for the right and 2 for the left. `size_offset_mm` is added to their radii."""
    right = make_ellipsoid((68, -32, -10), np.add((30, 27, 56), size_offset_mm))
    left = make_ellipsoid((-66, -36, 0), np.add((28, 25, 53), size_offset_mm))
    hila = make_ellipsoid((50, -22, -10), (20, 11, 22)) | make_ellipsoid((-49, -26, 0), (19, 10, 21))
    return ((right + 2 * left) * ~hila).astype(np.uint8)


def make_ct_voxels(size_offset_mm=0):
    """Return a contrast-enhanced CT, in Hounsfield units."""
    voxels = np.full(COORDINATES_MM.shape[:3], -1000)
    for mask, value_hu in [
        (make_ellipsoid((0, 0, 0), (152, 108, 999)), -100),  # subcutaneous fat
        (make_ellipsoid((0, 0, 0), (140, 96, 999)), 50),  # abdominal wall
        (make_ellipsoid((0, 4, 0), (130, 84, 999)), -90),  # visceral fat
        (make_ellipsoid((55, 15, 90), (72, 66, 58)), 105),  # liver
        (make_ellipsoid((-92, -20, 85), (28, 38, 38)), 115),  # spleen
        (make_ellipsoid((0, -70, 0), (52, 20, 999)), 50),  # back muscles
        (make_ellipsoid((0, -36, 0), (20, 22, 999)), 300),  # spine
        (make_aorta_mask(), 190),
        (make_label(size_offset_mm) > 0, 160),
    ]:
        voxels[mask] = value_hu
    # A multiplicative hash of the voxel index gives uniform noise of up to 15 HU.
    indices = np.arange(voxels.size, dtype=np.int64).reshape(voxels.shape)
    return (voxels + (indices**2 % 1_000_003 * 2_654_435_761 >> 16) % 31 - 15).astype(np.int16)


def save_voxels(path, voxels):
    affine = nibabel.affines.from_matvec(np.diag(SPACING_MM), ORIGIN_MM).astype(float)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    return path


def write_phantoms(directory):
    """Write two CTs, and a DCE series, label and outline that match the first. Return the paths by stem."""
    label, ct = make_label(), make_ct_voxels()
    baseline = np.maximum(ct + 200, 0)[..., None] // 2
    series = baseline + make_aorta_mask()[..., None] * AORTA_CURVE + (label > 0)[..., None] * KIDNEY_CURVE
    outline = label * (np.arange(label.shape[2]) == OUTLINE_SLICE_INDEX)
    # Dark bands across the second CT's left kidney give it a low confidence.
    banded_ct = make_ct_voxels(3)
    banded_ct[(make_label(3) == 2) & (COORDINATES_MM[..., 2] // 10 % 2 == 0)] -= 190
    volumes = {"P1": ct, "P2": banded_ct, "dce": series.astype(np.int16), "label": label, "outline": outline}
    frame_times_s = [index * FRAME_STEP_S for index in range(len(AORTA_CURVE))]
    (directory / "dce.json").write_text(json.dumps({"frame_times_s": frame_times_s}))
    return {name: save_voxels(directory / f"{name}.nii", voxels) for name, voxels in volumes.items()}
