import json
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, MRImageStorage, generate_uid
from scipy.integrate import solve_ivp

from renalkit.imaging.geometry import LPS_TO_RAS
from renalkit.imaging.image import Acquisition, Image
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.sidecar import build_sidecar_content, get_sidecar_path
from renalkit.measure.curves import Curves
from renalkit.measure.spgr import SpgrSequence
from renalkit.simulate.dce.tracer import compute_parker_blood_mm
from renalkit.simulate.structural.acquisition import AcquisitionProtocol
from renalkit.simulate.structural.scans import simulate_abdomen

ROOT = Path(__file__).parents[1]
PATIENT = {"age_years": 40, "height_m": 1.8, "typical": True}
SEQUENCE = SpgrSequence(0.004, 17)
AFFINE = np.array([[-1.5, 0, 0, 30], [0, -2.0, 0, 20], [0, 0, 3.0, -7], [0, 0, 0, 1]])


def simulate_polycystic_t2(seed):
    return simulate_abdomen(seed, "t2", kidney_ml=800, protocol=AcquisitionProtocol(1, 1.6, 4, 4, 0.6))


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_nifti(path, image.voxels, image.affine)
    if image.frame_times_s is not None:
        get_sidecar_path(path).write_text(json.dumps(build_sidecar_content(image)))
    return path


def load_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def compute_side_dices(mask, label):
    return [compute_dice(mask == side, label == side) for side in (1, 2)]


def make_noise_image(frame_count=1, shape=(7, 6, 5)):
    voxels = np.random.default_rng(0).integers(0, 900, (frame_count, *shape)).astype(np.int16)
    return Image(voxels, AFFINE, np.arange(frame_count) * 2.5) if frame_count > 1 else Image(voxels[0], AFFINE)


def reorder_axes(image, order, flips):
    """Return `image` with permuted and flipped voxel axes, and the same patient coordinates."""
    flipped = image.crop(tuple(slice(None, None, flip) for flip in flips))
    leading = image.voxels.ndim - 3
    voxels = flipped.voxels.transpose(*range(leading), *(axis + leading for axis in order))
    return replace(image, voxels=np.ascontiguousarray(voxels), affine=flipped.affine[:, [*order, 3]])


def write_dicom(directory, image, start_s=36_000, series_per_frame=False, syntax=None, **extra):
    """Write one file per slice and frame, with random names and no extension. Return the paths by (frame, slice)."""
    directory.mkdir(parents=True, exist_ok=True)
    lps, spacing_mm, dynamic = LPS_TO_RAS @ image.affine, image.grid.spacing_mm, image.frames > 1
    study, series, reference, paths = generate_uid(), generate_uid(), generate_uid(), {}
    for frame, volume in enumerate(image.voxels if dynamic else image.voxels[None]):
        series = generate_uid() if series_per_frame else series
        clock_s = (start_s + (image.frame_times_s[frame] if dynamic else 0)) % 86_400
        for index in range(volume.shape[2]):
            file = pydicom.Dataset()
            file.file_meta = pydicom.dataset.FileMetaDataset()
            file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            file.SOPClassUID, file.Modality = (MRImageStorage, "MR") if dynamic else (CTImageStorage, "CT")
            file.StudyInstanceUID, file.SeriesInstanceUID, file.FrameOfReferenceUID = study, series, reference
            file.PatientName, file.PatientID, file.PatientBirthDate = "SECRETNAME^X", "SECRETID", "19510203"
            file.SeriesNumber, file.InstanceNumber, file.SliceThickness = 3, len(paths) + 1, 9.9
            file.AcquisitionTime = f"{int(clock_s // 3600):02d}{int(clock_s % 3600 // 60):02d}{clock_s % 60:09.6f}"
            file.ImagePositionPatient = [f"{value:.4f}" for value in (lps @ [0, 0, index, 1])[:3]]
            file.ImageOrientationPatient = [f"{value:.7f}" for value in (lps[:3, :2] / spacing_mm[:2]).T.ravel()]
            file.PixelSpacing = [f"{value:.6f}" for value in spacing_mm[1::-1]]
            file.set_pixel_data((volume[..., index].T + 1024 * (not dynamic)).astype(np.int16), "MONOCHROME2", 16)
            if dynamic:
                file.RepetitionTime, file.FlipAngle, file.MagneticFieldStrength = 3.6, 15, 3
            else:
                file.RescaleSlope, file.RescaleIntercept = 1, -1024
            for keyword, value in extra.items():
                setattr(file, keyword, value)
            if syntax:
                file.compress(syntax)
            paths[frame, index] = directory / file.SOPInstanceUID[-14:].replace(".", "")
            file.save_as(paths[frame, index], enforce_file_format=True)
    return paths


def select_right_kidney(label):
    return label.replace_voxels(label.voxels * (label.voxels == 1))


def list_backups(directory):
    return [(path.name, path.read_bytes()) for path in sorted(directory.glob("earlier/*/*"))]


def simulate_model_curves(gfr_ml_min, dose=0.5, transit_s=200):
    """Return curves of the two-compartment model, integrated by a general ODE solver."""
    times_s = np.arange(0, 240, 2.0)

    def compute_blood_mm(time_s):
        return dose * compute_parker_blood_mm(time_s - 20) * (time_s > 20)

    def compute_derivative(time_s, state):
        return [
            (compute_blood_mm(time_s) / 0.55 - state[0]) / 5,
            gfr_ml_min / 60 / 150 * state[0] - state[1] / transit_s,
        ]

    plasma, tubules = solve_ivp(compute_derivative, (0, 240), [0, 0], t_eval=times_s, max_step=0.5).y
    kidney = SEQUENCE.compute_signal(1 / 1.54 + 4 * (0.2 * plasma + tubules))
    return Curves(
        times_s,
        SEQUENCE.compute_signal(1 / 1.63 + 4 * compute_blood_mm(times_s)),
        {1: kidney},
        {1: 150},
        Acquisition("MR", 0.004, 17, 3),
    )
