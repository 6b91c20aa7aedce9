"""Masses, polycystic livers, horseshoe kidneys and the classes that the abdomen model's networks learn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import renalkit
from renalkit.imaging.geometry import LEFT, RIGHT, Grid
from renalkit.imaging.substructures import Part
from renalkit.simulate.ground_truth import compute_organ_fractions, compute_part_fractions
from renalkit.simulate.phantom import CYST, KIDNEY, render_phantom
from renalkit.simulate.procedural import generate_horseshoe_anatomy, generate_procedural_anatomy
from renalkit.simulate.structural import training_samples
from renalkit.simulate.subject import Kidney, draw_subject
from renalkit.transforms.spatial import WholeScand


def render_subject(seed, kidney, spacing_mm, margin_mm, anatomy=None, **options):
    anatomy, random = anatomy or generate_procedural_anatomy(45), np.random.default_rng(seed)
    subject = draw_subject(anatomy, (kidney, Kidney()), "ct", random, scale=1, **options)
    grid = Grid.from_bounds(subject.get_joint_bounds_mm() + np.c_[[-margin_mm, margin_mm]], spacing_mm)
    return subject, grid, render_phantom(subject, grid)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from(["cystic", "polycystic", "hydronephrotic"]))
def test_part_fractions_partition_kidney_and_exclude_pelvis(seed, condition):
    _, _, phantom = render_subject(seed, Kidney(condition, 600, mass_radius_mm=15, stone_count=1), 3, 10)
    parenchyma, core, pelvis, mass, wall = fractions = compute_part_fractions(phantom, RIGHT)
    kidney = phantom.layers[KIDNEY] * (phantom.sides == RIGHT)
    assert fractions.min() > -1e-6
    assert np.allclose(parenchyma + core + mass + wall, kidney, atol=1e-5)
    assert (kidney + pelvis).max() < 1 + 1e-5
    assert (core + wall <= phantom.layers[CYST] + 1e-5).all()


def test_cyst_cores_separate_touching_cysts():
    _, grid, phantom = render_subject(1, Kidney("polycystic", 900), 1.6, 5)
    _, core, _, _, wall = compute_part_fractions(phantom, RIGHT).reshape(-1, *grid.shape)
    cyst_sizes, core_sizes = (np.bincount(ndimage.label(x > 0.5)[0].ravel())[1:] for x in (core + wall, core))
    assert cyst_sizes.max() > 0.5 * cyst_sizes.sum()
    assert core_sizes.max() < 0.25 * core_sizes.sum()


def test_mass_has_requested_size_and_lies_in_its_kidney():
    conditions = Kidney(), Kidney(mass_radius_mm=22)
    case = renalkit.simulate_abdomen(45, "ct", conditions=conditions)
    is_mass = case.parts.voxels == Part.MASS
    assert is_mass.sum() * case.scan.grid.voxel_volume_ml == pytest.approx(4 / 3 * np.pi * 2.2**3, rel=0.35)
    assert (case.label.voxels[is_mass] == LEFT).all()


def test_polycystic_liver_gains_requested_volume_as_cysts():
    volumes_ml = []
    for gain_ml in (0, 2000):
        subject, grid, phantom = render_subject(3, Kidney(), 5, 170, liver_gain_ml=gain_ml)
        volumes_ml.append(compute_organ_fractions(phantom, subject)[[2, 4]].sum(axis=1) * grid.voxel_volume_ml)
    assert volumes_ml[1].sum() - volumes_ml[0].sum() == pytest.approx(2000, rel=0.3)
    assert volumes_ml[1][1] > 1000


def test_horseshoe_kidneys_are_joined_below_their_centres():
    _, grid, phantom = render_subject(0, Kidney(), 2, 10, generate_horseshoe_anatomy(1))
    right, left = (((phantom.layers[KIDNEY] > 0.5) & (phantom.sides == side)).reshape(grid.shape) for side in (1, 2))
    isthmus = np.argwhere(ndimage.binary_dilation(right) & left)
    assert len(isthmus) > 30
    assert isthmus[:, 2].max() < np.argwhere(left)[:, 2].mean()


def test_misoriented_sample_names_sides_by_header_and_organs_by_anatomy(monkeypatch):
    for name in ("TRANSPOSITION", "MIRROR", "OFF_TARGET", "EXTREMITY", "LOCALISER_TRUNCATION", "LIMITED_STACK"):
        monkeypatch.setattr(training_samples, f"{name}_PROBABILITY", 0)
    monkeypatch.setattr(training_samples, "MISORIENTATION_PROBABILITY", 1)
    monkeypatch.setattr(training_samples, "CONDITION_PROBABILITIES", {("healthy", "healthy"): 1})
    view, liver_sides = WholeScand((48, 40, 40), spacing_mm=8), set()
    for seed in range(8):
        random = np.random.default_rng(seed)
        label = training_samples.simulate_localiser_sample([generate_procedural_anatomy(45)], view, random)["label"]
        right, left, liver, spleen = (label.grid.to_world(ndimage.center_of_mass(x))[0] for x in label.voxels[:4])
        assert right > left
        liver_sides.add(liver > spleen)
    assert liver_sides == {True, False}
