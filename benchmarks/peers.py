"""Baseline pipelines, written conventionally with standard libraries. requirements-peers.txt lists the dependencies."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from types import EllipsisType
from typing import Self

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet, DynUNet
from monai.transforms import Resize
from scipy import ndimage
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier

from renalkit.forest.config import ForestConfig
from renalkit.forest.patches import Patch
from renalkit.imaging.geometry import Box, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample, resample_to_label_map
from renalkit.imaging.slice_outline import Outlines
from renalkit.measure.curves import Curves
from renalkit.utils.concurrency import get_thread_count

# Number of training voxels per kidney. Heuristic.
SAMPLES_PER_KIDNEY = 5000
# Fraction of the training voxels that is drawn from the dilated kidney mask. Heuristic.
NEAR_SAMPLE_FRACTION = 0.7
# Fraction of the training voxels that is drawn from the entire patch. Heuristic.
UNIFORM_SAMPLE_FRACTION = 0.3
# Width of the maximum filter that dilates the kidney mask, in voxels. Heuristic.
DILATION_WIDTH_VOXELS = 13
# Number of box features. Heuristic.
FEATURE_COUNT = 100
# Maximum offset of a feature's box along each axis, in voxels. Heuristic.
MAX_OFFSET_VOXELS = 10
# Input shape of both networks of the baseline cascade, in voxels.
NETWORK_INPUT_SHAPE = (64, 64, 64)


def compute_fastgeodis_distance(intensity: np.ndarray, seeds: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the geodesic distance from `seeds` after 4 FastGeodis iterations. The volumes have shape (x, y, z)."""
    import FastGeodis

    image, mask = (
        torch.from_numpy(np.ascontiguousarray(array, np.float32))[None, None] for array in (intensity, ~seeds)
    )
    return FastGeodis.generalised_geodesic3d(image, mask, [float(size) for size in spacing_mm], 1e10, 0.5, 4)[
        0, 0
    ].numpy()


class BaselineForest:
    """FastGeodis, a bank of 100 box features and a scikit-learn forest, on renalkit's working grid."""

    def __init__(self, config: ForestConfig) -> None:
        rng, self.config = np.random.default_rng(0), replace(config, channels=())
        # Each feature is (channel index, box size, box offset, whether the centre voxel's value is subtracted).
        self.feature_bank: list[tuple[int, int, np.ndarray, int]] = [
            (
                int(rng.integers(2)),
                rng.choice([1, 3, 5, 9]),
                rng.integers(-MAX_OFFSET_VOXELS, MAX_OFFSET_VOXELS + 1, 3) * (index > 15),
                index % 2,
            )
            for index in range(FEATURE_COUNT)
        ]
        self.forest = RandomForestClassifier(
            50, max_depth=18, min_samples_leaf=10, n_jobs=get_thread_count(), random_state=0
        )

    def compute_features(self, scan: Image, outlines: Outlines, side: int) -> tuple[Patch, np.ndarray]:
        """Return the patch around kidney `side`, and its features of shape (voxels, FEATURE_COUNT)."""
        patch = self.config.prepare_patch(self.config.preprocess_scan(scan), outlines, (side,))
        hu = patch.channels[0] * patch.span_hu
        channels = [hu, compute_fastgeodis_distance(hu, patch.get_seeds(side), patch.spacing_mm)]
        box_means = {
            (channel_index, box_size): np.pad(ndimage.uniform_filter(channel, box_size), MAX_OFFSET_VOXELS, "edge")
            for channel_index, channel in enumerate(channels)
            for box_size in (1, 3, 5, 9)
        }
        feature_maps = np.empty((FEATURE_COUNT, *patch.grid.shape), np.float32)
        for feature_map, (channel_index, box_size, offset, is_relative) in zip(
            feature_maps, self.feature_bank, strict=True
        ):
            feature_map[...] = box_means[channel_index, box_size][
                tuple(
                    slice(MAX_OFFSET_VOXELS + shift, MAX_OFFSET_VOXELS + shift + length)
                    for shift, length in zip(offset, patch.grid.shape, strict=True)
                )
            ]
            feature_map -= channels[channel_index] if is_relative else 0
        return patch, feature_maps.reshape(FEATURE_COUNT, -1).T

    def fit(self, cases: Iterable[tuple[Image, Image, Outlines]]) -> Self:
        """Train on voxels sampled from each (scan, label, outlines) in `cases`."""
        rng, feature_rows, targets = np.random.default_rng(0), [], []
        for scan, label, outlines in cases:
            for side in outlines:
                patch, features = self.compute_features(scan, outlines, side)
                cropped_label = label.crop(find_bounding_box(label.voxels == side, 2))
                is_kidney = (
                    resample(cropped_label.replace_voxels(cropped_label.voxels == side), patch.grid, outside=0) > 0.5
                )
                near_indices = np.flatnonzero(ndimage.maximum_filter(is_kidney, DILATION_WIDTH_VOXELS))
                sample_indices = np.concatenate(
                    [
                        rng.choice(near_indices, int(NEAR_SAMPLE_FRACTION * SAMPLES_PER_KIDNEY)),
                        rng.integers(is_kidney.size, size=int(UNIFORM_SAMPLE_FRACTION * SAMPLES_PER_KIDNEY)),
                    ]
                )
                feature_rows.append(features[sample_indices])
                targets.append(is_kidney.ravel()[sample_indices])
        self.forest.fit(np.concatenate(feature_rows), np.concatenate(targets))
        return self

    def segment(self, scan: Image, outlines: Outlines) -> Image:
        """Return the label map on the grid of `scan`, keeping the connected components that overlap the outlines."""
        probabilities = {}
        for side in outlines:
            patch, features = self.compute_features(scan, outlines, side)
            probability = self.forest.predict_proba(features)[:, 1].reshape(patch.grid.shape)
            components = ndimage.label(probability > 0.5)[0]
            probabilities[side] = [
                Image(probability * np.isin(components, [0, *components[patch.get_seeds(side)]]), patch.grid.affine)
            ]
        return scan.replace_voxels(resample_to_label_map(probabilities, scan.grid))


def prepare_segmenter_input(series: Image, box: Box) -> torch.Tensor:
    """Resample `series` within `box` to 50 time points and 64 voxels per axis, with zero mean and unit variance."""
    assert series.frame_times_s is not None
    weights = np.stack(
        [np.interp(np.linspace(0, 300, 50), series.frame_times_s, impulse) for impulse in np.eye(series.frames)], 1
    )
    series_box: tuple[EllipsisType | slice, ...] = (..., *box)
    crop = Resize(NETWORK_INPUT_SHAPE, mode="trilinear")(
        np.tensordot(weights.astype(np.float32), series.voxels[series_box], 1)
    ).as_tensor()
    return (crop - crop.mean()) / crop.std()


class BaselineCascade:
    """scikit-learn's PCA, MONAI's Resize and two default BasicUNets. They are untrained, so `segment` takes boxes."""

    def __init__(self) -> None:
        self.localiser, self.segmenter = BasicUNet(3, 5, 3).eval(), BasicUNet(3, 50, 2).eval()

    @torch.inference_mode()
    def segment(self, series: Image, boxes: dict[int, Box]) -> np.ndarray:
        """Return the (x, y, z) label map within each side's box. The localiser runs only to be timed."""
        components = PCA(5).fit_transform(series.voxels.reshape(series.frames, -1).T.astype(np.float32))
        self.localiser(
            Resize(NETWORK_INPUT_SHAPE, mode="trilinear")(components.T.reshape(5, *series.grid.shape)).as_tensor()[None]
        ).argmax(1)
        mask = np.zeros(series.grid.shape, np.uint8)
        for side, box in boxes.items():
            probability = self.segmenter(prepare_segmenter_input(series, box)[None]).softmax(1)[0, 1:]
            mask[box][np.asarray(Resize(mask[box].shape, mode="trilinear")(probability))[0] > 0.5] = side
        return mask


def build_sliding_window_segmenter() -> Callable[[Image], torch.Tensor]:
    """Return an untrained segmenter with nnU-Net's standard 3D network: 1.5 mm, 128-voxel patches, 25% overlap."""
    strides = [1, 2, 2, 2, 2, 2]
    network = DynUNet(3, 1, 3, [3] * 6, strides, strides[1:], filters=[32, 64, 128, 256, 320, 320]).eval()

    @torch.inference_mode()
    def segment_scan(scan: Image) -> torch.Tensor:
        bounds_mm = scan.grid.get_bounds_mm()
        size_mm = np.ptp(bounds_mm, axis=0)
        voxels = resample(scan, Grid.from_box(bounds_mm.mean(axis=0), size_mm, np.rint(size_mm / 1.5)))
        return sliding_window_inference(torch.from_numpy(voxels)[None, None], 128, 1, network).argmax(1)

    return segment_scan


def estimate_dcmri_gfr_ml_min(curves: Curves, side: int) -> float:
    """Fit dcmri's kidney model to one kidney, with the settings of dcmri's example for this data set."""
    import dcmri

    acquisition = curves.acquisition
    model = dcmri.Kidney(
        aif=curves.aorta,
        t=curves.times_s,
        vol=curves.volumes_ml[side],
        TR=acquisition.tr_s,
        FA=acquisition.flip_deg,
        field_strength=acquisition.field_t,
        agent=acquisition.agent,
        t0=15,
        R10a=1 / dcmri.T1(acquisition.field_t, "blood"),
        R10=1 / curves.kidney_t1_s.get(side, dcmri.T1(acquisition.field_t, "kidney")),
    )
    model.train(curves.times_s, curves.kidneys[side])
    return 60 * model.params("GFR")
