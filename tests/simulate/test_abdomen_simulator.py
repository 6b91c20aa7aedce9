import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, spatial, special

import renalkit
from renalkit.cohort.anatomies import load_case_anatomy
from renalkit.cohort.data_list import Case
from renalkit.imaging.geometry import Grid
from renalkit.imaging.random_fields import draw_random_field
from renalkit.simulate.anatomy import DEPTH, SIDE_FACTOR, TISSUE_AND_SIDE
from renalkit.simulate.completion import rasterize_ellipsoid
from renalkit.simulate.from_labels import build_anatomy_from_labels
from renalkit.simulate.label_bias import measure_label_bias_mm
from renalkit.simulate.phantom import CONTENT, CYST, KIDNEY, render_phantom
from renalkit.simulate.procedural import generate_procedural_anatomy
from renalkit.simulate.spheres import RADIUS, TISSUE, make_spheres, pack_spheres
from renalkit.simulate.structural.acquisition import AcquisitionProtocol
from renalkit.simulate.structural.training_samples import simulate_localiser_sample, simulate_segmenter_sample
from renalkit.simulate.subject import Kidney, draw_subject
from renalkit.simulate.tissues import Tissue
from renalkit.transforms.spatial import CropToKidneyd, WholeScand
from renalkit.workflow.datasets import to_network_sample

seeds = st.integers(0, 10**6)
conditions = st.sampled_from(["healthy", "cystic", "polycystic", "atrophic", "hydronephrotic"])


def draw_procedural_subject(seed, condition="healthy", modality="ct", **options):
    kidneys, random = (Kidney(condition), Kidney(condition)), np.random.default_rng(seed)
    return draw_subject(generate_procedural_anatomy(45), kidneys, modality, random, **options)


def compute_tissue_centres_mm(anatomy):
    """Return the centre of each tissue that fills over 20 mL."""
    tissues = np.where(anatomy.body[..., DEPTH] > 128, anatomy.body[..., TISSUE_AND_SIDE] % SIDE_FACTOR, Tissue.FAT)
    indices = {tissue: np.argwhere(tissues[::2, ::2, ::2] == tissue) * 2 for tissue in Tissue}
    min_count = 20 / (8 * anatomy.grid.voxel_volume_ml)
    return {tissue: anatomy.grid.to_world(rows.mean(0)) for tissue, rows in indices.items() if len(rows) > min_count}


@given(seeds, conditions, st.booleans())
def test_subject_kidney_points_map_back_to_anatomy(seed, condition, is_mirrored):
    subject = draw_procedural_subject(seed, condition, is_mirrored=is_mirrored)
    for side, points in subject.anatomy.get_kidney_points().items():
        points_mm = points[points[:, 3] < 0][:300, :3]
        round_trip_mm = subject.deformation.to_anatomy_mm(subject.deformation.to_scanner_mm(side, points_mm))
        assert np.median(np.linalg.norm(round_trip_mm - points_mm, axis=1)) < 0.5


@settings(max_examples=5)
@given(seeds, conditions, st.sampled_from(["ct", "mri", "dce"]))
def test_phantom_has_valid_fractions_and_same_volumes_on_any_grid(seed, condition, modality):
    subject, volumes_ml = draw_procedural_subject(seed, condition, modality, scale=1), []
    for spacing_mm in ((1.5, 1.5, 1.5), (1.7, 2.1, 1.9)):
        grid = Grid.from_bounds(subject.get_joint_bounds_mm() + np.c_[[-20, 20]], spacing_mm)
        layers = render_phantom(subject, grid).layers
        assert layers[: CYST + 1].min() > -1e-5 and layers[: CONTENT + 1].sum(axis=0).max() < 1 + 1e-5
        volumes_ml.append(layers[KIDNEY].sum() * grid.voxel_volume_ml)
    assert volumes_ml[0] == pytest.approx(volumes_ml[1], rel=0.03)


def test_label_map_is_completed_around_its_own_organs():
    grid = Grid.from_box((10, -20, 5), (330, 240, 200), (110, 80, 50))
    structures = np.zeros(grid.shape, np.uint8)
    x_mm, y_mm, z_mm = grid.get_coordinates_mm()
    for value, (x, y, z), radius_mm in ((1, (80, -40, -10), 30), (2, (-60, -40, 0), 30), (3, (70, 30, 50), 45)):
        structures[(x_mm - x) ** 2 + (y_mm - y) ** 2 + (z_mm - z) ** 2 < radius_mm**2] = value
    names, label = {1: "kidney_right", 2: "kidney_left", 3: "Liver"}, structures * (structures < 3)
    anatomy = build_anatomy_from_labels(
        renalkit.Image(structures, grid.affine), names, renalkit.Image(label, grid.affine)
    )
    centres_mm = compute_tissue_centres_mm(anatomy)
    assert centres_mm[Tissue.LIVER] == pytest.approx([70, 30, 50], abs=2)
    assert centres_mm[Tissue.SPLEEN][0] < -40
    assert centres_mm[Tissue.MARROW][1] < centres_mm[Tissue.ARTERY][1] < centres_mm[Tissue.BOWEL][1]
    assert {Tissue.MUSCLE, Tissue.AIR} < centres_mm.keys()


def test_localiser_sample_has_right_kidney_on_right_even_when_mirrored(monkeypatch):
    monkeypatch.setattr("renalkit.simulate.structural.training_samples.TRANSPOSITION_PROBABILITY", 0)
    view, anatomy, right_offsets_voxels = WholeScand((40, 32, 32), 10), generate_procedural_anatomy(45), []
    for seed in range(25):
        sample = simulate_localiser_sample([anatomy], view, np.random.default_rng(seed))
        channels, target = to_network_sample(view(sample)).values()
        assert np.isfinite(channels).all() and np.allclose(target.sum(axis=0), 1, atol=1e-5)
        if target[1:3].sum(axis=(1, 2, 3)).min() > 5:
            right_offsets_voxels.append(ndimage.center_of_mass(target[1])[0] - ndimage.center_of_mass(target[2])[0])
    assert len(right_offsets_voxels) >= 10
    assert min(right_offsets_voxels) > 0


@settings(max_examples=10)
@given(seeds)
def test_segmenter_sample_is_deterministic_for_seed(seed):
    view = CropToKidneyd((32, 32, 48), 0.12, True, 6)
    first_sample, second_sample = (
        list(
            to_network_sample(
                view(simulate_segmenter_sample([generate_procedural_anatomy(45)], view, np.random.default_rng(seed)))
            ).values()
        )
        for _ in range(2)
    )
    assert all(np.array_equal(*pair) for pair in zip(first_sample, second_sample, strict=True))
    assert first_sample[1].min() > -1e-5


@given(seeds, st.floats(6, 14))
def test_pack_spheres_splits_overlap_between_two_spheres(seed, radius_mm):
    grid = Grid.from_box(np.zeros(3), (60, 44, 40), (60, 40, 30))
    spheres = make_spheres([[-5, 0, 0], [5, 0, 0]], radius_mm, Tissue.CYST)
    packing = pack_spheres(grid, spheres, np.random.default_rng(seed))
    inside, x_mm = packing.nearest_mm < 0, np.broadcast_to(grid.get_coordinates_mm()[0], grid.shape).ravel()
    assert np.mean(packing.indices[inside] == (x_mm[inside] > 0)) > 0.8
    lens_mm3 = np.pi * (4 * radius_mm + 10) * (2 * radius_mm - 10) ** 2 / 12
    assert inside.sum() * grid.voxel_volume_ml == pytest.approx(
        (8 / 3 * np.pi * radius_mm**3 - lens_mm3) / 1000, rel=0.4
    )


@given(seeds, st.floats(1, 8))
def test_random_field_has_unit_variance(seed, scale_mm):
    grid = Grid.from_box(np.zeros(3), (120, 100, 90), (60, 70, 30))
    assert draw_random_field(grid, scale_mm, np.random.default_rng(seed)).std() == pytest.approx(1, abs=0.12)


@given(st.floats(-1.5, 1.5), st.floats(40, 250), st.floats(0.6, 1.1))
def test_label_bias_is_independent_of_enhancement_and_blur(bias_mm, kidney_hu, blur_mm):
    x_mm, y_mm, z_mm = Grid.from_box(np.array([3.0, -2, 1]), (70, 80, 90), (56, 64, 72)).get_coordinates_mm()
    edge_mm = np.sqrt(x_mm**2 + y_mm**2 + z_mm**2) - 24
    # Simulated liver (110 HU) obscures the kidney boundary where x_mm > 8.
    hu = np.where((x_mm > 8) & (edge_mm > 0), 110, -100 + (kidney_hu + 100) * special.ndtr(-edge_mm / blur_mm))
    assert measure_label_bias_mm(hu, edge_mm - bias_mm, 1.25) == pytest.approx(bias_mm, abs=0.15)


def test_label_bias_is_zero_without_surrounding_fat():
    x_mm, y_mm, z_mm = Grid.from_box(np.zeros(3), (60, 60, 60), (48, 48, 48)).get_coordinates_mm()
    edge_mm = np.sqrt(x_mm**2 + y_mm**2 + z_mm**2) - 20
    assert measure_label_bias_mm(np.where(edge_mm < 0, 150.0, 50), edge_mm - 1, 1.25) == 0


def test_bowel_loops_pass_near_kidneys_and_some_contain_oral_contrast():
    gaps_mm, contents = [], set()
    for seed in range(20):
        subject = draw_procedural_subject(seed)
        if len(spheres := subject.loops):
            points = subject.anatomy.get_kidney_points().items()
            kidneys_mm = np.vstack([subject.deformation.to_scanner_mm(side, rows[:, :3]) for side, rows in points])
            gaps_mm.append((spatial.KDTree(kidneys_mm).query(spheres[:, :3])[0] - spheres[:, RADIUS]).min())
            contents |= set(spheres[:, TISSUE])
    assert np.median(gaps_mm) < 10
    assert Tissue.ORAL_CONTRAST in contents


def test_t2_simulation_has_bright_cysts_and_requested_volume(polycystic_mri):
    case, _ = polycystic_mri
    cyst_intensity, tissue_intensity = (np.median(case.scan.voxels[case.parts.voxels == part]) for part in (4, 5))
    assert cyst_intensity > 1.3 * tissue_intensity
    assert np.count_nonzero(case.label.voxels) * case.label.grid.voxel_volume_ml == pytest.approx(1600, rel=0.5)


@pytest.mark.parametrize("name", ["ct/btcv0034_image", "anatomy/s0001_organs", "anatomy_flare/flare0001_organs"])
def test_simulation_from_real_anatomy_raises_no_flags(real_data, name):
    label_path, organs_path = (real_data / f"{name.rpartition('_')[0]}_{part}.nii.gz" for part in ("label", "organs"))
    anatomy = load_case_anatomy(Case(name, name, real_data / f"{name}.nii.gz", label_path, organs=organs_path))
    centres_mm = compute_tissue_centres_mm(anatomy)
    assert centres_mm[Tissue.LIVER][0] > centres_mm[Tissue.MARROW][0] > centres_mm[Tissue.SPLEEN][0]
    case = renalkit.simulate_abdomen(1, "t2", anatomy=anatomy, protocol=AcquisitionProtocol(2, 1.6, 4, 4, 0.5))
    assert renalkit.measure_mask(case.scan, case.label).report["flags"] == []


@pytest.mark.parametrize(("side", "sign"), [(1, 1), (2, -1)])
def test_solitary_kidney_lies_on_its_side_of_synthesized_spine(side, sign):
    grid = Grid.from_box((0, 0, 0), (80, 70, 120), (40, 35, 30))
    label = renalkit.Image((rasterize_ellipsoid(grid, (0, 0, 0), (30, 25, 50)) < 1) * np.uint8(side), grid.affine)
    spine_mm = compute_tissue_centres_mm(build_anatomy_from_labels(label, {}, label))[Tissue.SPINAL_FLUID]
    assert spine_mm[0] == pytest.approx(-71 * sign, abs=5)
