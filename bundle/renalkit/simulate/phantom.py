"""Rendering of a subject as tissue fractions, from which CT, MRI and DCE-MRI are all acquired.

The whole kidney is everything inside the renal capsule: parenchyma, the capsule itself, and every cyst with its wall,
including exophytic cysts. It excludes the pelvis, the vessels and the fat of the open hilum.

The coefficients in the kernels were chosen by comparing simulated with real slices.
"""

from typing import NamedTuple

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, Grid
from renalkit.simulate import anatomy as channels
from renalkit.simulate.anatomy import PARTIAL_VOLUME_MARGIN_MM, SIDE_FACTOR, decode_distance_mm, decode_hu
from renalkit.simulate.spheres import EXACT_MARGIN_MM, RADIUS, SIDE, TISSUE, Packing, pack_spheres
from renalkit.simulate.subject import KidneyShape, Subject
from renalkit.simulate.tissues import ENHANCEMENT_HU, TISSUE_COUNT, UNENHANCED_HU, Tissue
from renalkit.simulate.warping import COARSE, FINE, SURFACE, decode_noise, sample_noise, warp_anatomy
from renalkit.utils.jit import compile_inline, compile_kernel

# Rows of `Phantom.layers`. The first four are disjoint volume fractions, and the rest of a voxel is background.
WALL, CORTEX, MEDULLA, CONTENT = range(4)
KIDNEY, CYST = 4, 5  # ground-truth volume fractions of the whole kidney and of its cysts
RENAL_TEXTURE = 6  # deviation of the source CT from its typical parenchyma, in units of 100 HU
BACKGROUND_HU = 7
CYST_CORE = 8  # the part of CYST that is more than CYST_WALL_MM from the surface of its own cyst
ADMIXTURE = 9  # the weight of a second signal in CONTENT: blood that has settled in a cyst, or necrosis in a tumour

CYST_WALL_MM = 1.5  # with the septum, this puts about two of the segmenter's voxels between adjacent cores
BOWEL_WALL_MM = 2.5
BOWEL_HU = float((UNENHANCED_HU + ENHANCEMENT_HU)[Tissue.BOWEL])
MAX_STRAND_DISTANCE_MM = 11.0
MAX_FAT_LOSS_DISTANCE_MM = 21.0  # from the hull; less than the margin of the anatomy's kidney grid
MAX_ROUND_CYST_RADIUS_MM = 15.0
LOBULATION_FRACTION = 0.05  # the standard deviation of a tumour's surface, relative to its radius
INDENTATION_FRACTION = 0.2  # of the radius beyond that; much more would detach a giant cyst from its kidney


class Phantom(NamedTuple):
    """The composition of each voxel of a grid. The last axis of every array but `noise` is the flat voxel index.

    Attributes:
        layers: float32, with the rows that this module names.
        tissues: The background's `Tissue`, apart from any fat, whose fraction follows from `BACKGROUND_HU`.
        contents: What the `CONTENT` fraction holds: a `Tissue`, or `TISSUE_COUNT` plus an index of `Subject.fluid`.
        sides: The side, in the scan, of the nearer kidney.
        noise: The result of `sample_noise`.
    """

    layers: np.ndarray
    tissues: np.ndarray
    contents: np.ndarray
    sides: np.ndarray
    noise: np.ndarray


class _Style(NamedTuple):
    """Rendering parameters, drawn once per subject."""

    voxel_mm: float
    fills_bowel: bool  # false where a real CT already shows the contents
    includes_clefts: bool  # the MRI labelling convention
    fat_loss_mm: float  # thickness of perirenal fat that adjacent organs replace in a lean patient
    perirenal_fat_mm: float  # thickness of the fat that then remains on the capsule
    fluid_threshold: float  # bowel contains fluid where the coarse noise exceeds this
    capsule_mm: float
    is_capsule_visible: bool
    wall_mm: float
    bridge_mm: float  # approximate width of the gaps between cysts that the capsule spans
    column_mm: float
    fibrosis_fraction: float
    microcyst_fraction: float  # maximum fraction of the parenchyma in cysts that are too small to resolve
    strand_fraction: float  # maximum volume fraction of fluid strands in the perirenal fat
    strand_distance_mm: float
    necrosis_threshold: float
    level_period: int  # one in this many cysts has a fluid level


def render_phantom(subject: Subject, grid: Grid) -> Phantom:
    """Render the body, bowel loops, parenchyma and fluid spheres of `subject`, in that order, on `grid`."""
    random, (body, kidneys) = np.random.default_rng(subject.seed), warp_anatomy(subject, grid)
    style, typical_hu = _draw_style(subject, grid, random), subject.anatomy.typical_hu
    tissues, contents, sides = (np.zeros(len(body), dtype) for dtype in (np.uint8, np.int32, np.uint8))
    noise = sample_noise(grid, subject.scale, random)
    phantom = Phantom(np.zeros((10, len(body)), np.float32), tissues, contents, sides, noise)
    shapes = tuple(subject.shapes.get(side, KidneyShape()) for side in SIDE_NAMES)
    _render_body(phantom, body, kidneys, shapes, typical_hu, style)
    if len(subject.loops):
        packing = pack_spheres(grid, subject.loops, random)
        _render_loops(phantom, body, kidneys, shapes, packing, subject.loops, style)
    pyramids = pack_spheres(grid, subject.pyramids, random)
    _render_parenchyma(phantom, body, kidneys, shapes, pyramids, typical_hu[Tissue.CORTEX], style)
    if len(subject.fluid):
        packing = pack_spheres(grid, subject.fluid, random)
        _render_fluid(phantom, kidneys, shapes, packing, subject.fluid, style)
        y_mm = np.broadcast_to(grid.get_coordinates_mm()[1], grid.shape)[grid.shape[0] // 2, :, grid.shape[2] // 2]
        _render_admixture(phantom, packing, subject.fluid, y_mm.copy(), grid.shape[2], style)
    return phantom._replace(sides=sides if subject.get_side_in_scan(1) == 1 else 3 - sides)


def _draw_style(subject: Subject, grid: Grid, random: np.random.Generator) -> _Style:
    is_ct = subject.modality == "ct"
    is_lean = random.random() < (0.2 if is_ct and not subject.is_enlarged else 0.45) / min(subject.scale, 1) ** 2
    return _Style(
        voxel_mm=float(np.median(grid.spacing_mm)),
        fills_bowel=not (is_ct and subject.anatomy.is_scanned),
        includes_clefts=subject.modality == "mri",
        fat_loss_mm=random.uniform(2, 14) * is_lean,
        perirenal_fat_mm=max(random.uniform(-1, 2), 0.0),
        fluid_threshold=random.uniform(-0.6, 1.8),
        # The true GFR is that of the labelled volume, so a DCE series has no capsule inside its label.
        capsule_mm=random.uniform(0.2, 0.9) * (subject.modality != "dce"),
        is_capsule_visible=bool(random.random() < 0.35),
        wall_mm=random.uniform(0.7, 1.7),
        bridge_mm=random.uniform(2, 8),
        column_mm=subject.scale * random.uniform(2, 6),
        fibrosis_fraction=max(random.uniform(-0.3, 0.8), 0.0) * subject.is_enlarged,
        microcyst_fraction=max(random.uniform(-0.2, 0.6), 0.0) * subject.is_enlarged,
        strand_fraction=max(random.uniform(-1.6, 0.8), 0.0),
        strand_distance_mm=random.uniform(1.5, 7),
        necrosis_threshold=random.uniform(0.2, 2.2),
        level_period=int(random.integers(6, 60)),
    )


@compile_inline
def clamp_unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)


@compile_inline
def _get_coverage(signed_mm: float, style: _Style) -> float:
    """Return the fraction of a voxel that is inside a surface, from the signed distance at its centre."""
    return clamp_unit(0.5 - signed_mm * (1 / style.voxel_mm))


@compile_inline
def _compute_surfaces_mm(
    kidneys: np.ndarray, noise: np.ndarray, voxel: int, shape: KidneyShape, style: _Style
) -> tuple[float, float, float]:
    """Return the signed distances to the remodelled parenchyma, ground truth and hull, ignoring `thickness_mm`."""
    offset_mm = shape.erosion_mm + shape.roughness_mm * decode_noise(noise[voxel, SURFACE])
    label_mm = shape.scale * decode_distance_mm(kidneys[voxel, channels.LABEL]) + offset_mm
    hull_mm = shape.scale * decode_distance_mm(kidneys[voxel, channels.HULL]) + offset_mm
    envelope_mm = shape.scale * decode_distance_mm(kidneys[voxel, channels.ENVELOPE]) + offset_mm
    parenchyma_mm = label_mm + shape.sinus_fill * (hull_mm - label_mm)
    return parenchyma_mm, min(parenchyma_mm, envelope_mm) if style.includes_clefts else parenchyma_mm, hull_mm


@compile_inline
def _remove_fraction(layers: np.ndarray, voxel: int, fraction: float) -> None:
    """Remove `fraction` of everything in a voxel."""
    for row in range(CONTENT + 1):
        layers[row, voxel] *= 1 - fraction


@compile_inline
def _add_content(layers: np.ndarray, contents: np.ndarray, voxel: int, fraction: float, content: int) -> None:
    """Add `fraction` of `content` to a voxel, which records only its larger content."""
    if fraction > layers[CONTENT, voxel]:
        contents[voxel] = content
    layers[CONTENT, voxel] += fraction


@compile_kernel
def _render_body(
    phantom: Phantom, body: np.ndarray, kidneys: np.ndarray, shapes: tuple, typical_hu: np.ndarray, style: _Style
) -> None:
    layers, tissues, contents, sides, noise = phantom
    for voxel in range(len(body)):
        side, tissue = divmod(int(np.int64(body[voxel, channels.TISSUE_AND_SIDE])), SIDE_FACTOR)
        hu, depth_mm = decode_hu(body[voxel, channels.BACKGROUND_HU]), decode_distance_mm(body[voxel, channels.DEPTH])
        coarse, fine = decode_noise(noise[voxel, COARSE]), decode_noise(noise[voxel, FINE])
        if decode_distance_mm(kidneys[voxel, channels.HULL]) < MAX_FAT_LOSS_DISTANCE_MM and tissue != Tissue.AIR:
            shape, source_hu = shapes[side - 1], decode_hu(body[voxel, channels.SOURCE_HU])
            label_mm = decode_distance_mm(kidneys[voxel, channels.LABEL])
            hull_mm = _compute_surfaces_mm(kidneys, noise, voxel, shape, style)[2]
            if shape.keeps_source_hu:
                hu, tissue = source_hu, Tissue.VEIN.value if hull_mm < 0 else tissue
                tissue = Tissue.CORTEX.value if label_mm < PARTIAL_VOLUME_MARGIN_MM else tissue
            elif hull_mm < 0:
                # Retain the source vessels and calyces in the sinus, but not the source kidney's partial-volume edge.
                hu += (source_hu - hu) * clamp_unit(label_mm / PARTIAL_VOLUME_MARGIN_MM + 0.4 * (style.fat_loss_mm > 0))
                tissue = Tissue.URINE.value if coarse + fine / 2 > 0.2 else Tissue.VEIN.value
            if hu < 0 and style.fat_loss_mm > 0:
                anatomy_hull_mm = decode_distance_mm(kidneys[voxel, channels.HULL])
                depth_mm += style.fat_loss_mm * clamp_unit(2 - 2 * anatomy_hull_mm / MAX_FAT_LOSS_DISTANCE_MM)
                organ_fraction = _get_coverage(-depth_mm, style) * _get_coverage(
                    style.perirenal_fat_mm - hull_mm, style
                )
                hu += organ_fraction * (max(typical_hu[tissue], 10) + 5 * fine - hu)
            if style.strand_fraction > 0 and 0 < hull_mm < MAX_STRAND_DISTANCE_MM:
                shell = clamp_unit(1.3 - abs(hull_mm - style.strand_distance_mm * abs(coarse + 0.3)) / style.voxel_mm)
                fraction = style.strand_fraction * shell * clamp_unit((1 + fine + coarse) / 2) * clamp_unit(-hu / 60)
                _add_content(layers, contents, voxel, fraction, Tissue.URINE.value)
        if tissue == Tissue.BOWEL and style.fills_bowel and depth_mm > 0 and not -0.4 < coarse < style.fluid_threshold:
            content = Tissue.BOWEL_FLUID.value if coarse > style.fluid_threshold else Tissue.STOOL.value
            fraction = _get_coverage(BOWEL_WALL_MM - depth_mm, style) * (1 - layers[CONTENT, voxel])
            _add_content(layers, contents, voxel, fraction, content)
        layers[BACKGROUND_HU, voxel], tissues[voxel], sides[voxel] = hu, tissue, side


@compile_kernel
def _render_loops(
    phantom: Phantom,
    body: np.ndarray,
    kidneys: np.ndarray,
    shapes: tuple,
    packing: Packing,
    loops: np.ndarray,
    style: _Style,
) -> None:
    (layers, tissues, contents, sides, noise), (indices, nearest_mm, _) = phantom, packing
    for voxel in range(len(body)):
        if nearest_mm[voxel] > 3:
            continue
        # A loop overwrites only fat, small vessels and other bowel, and never the kidney.
        ripple, fine = decode_noise(noise[voxel, SURFACE]), decode_noise(noise[voxel, FINE])
        hull_mm = _compute_surfaces_mm(kidneys, noise, voxel, shapes[sides[voxel] - 1], style)[2]
        surface_mm = max(nearest_mm[voxel] + ripple, 1 + style.perirenal_fat_mm - hull_mm)
        if tissues[voxel] != Tissue.BOWEL and tissues[voxel] != Tissue.VEIN:
            surface_mm = max(surface_mm, decode_distance_mm(body[voxel, channels.DEPTH]) + 1)
        fraction = _get_coverage(surface_mm, style)
        if fraction > 0:
            layers[BACKGROUND_HU, voxel] += fraction * (BOWEL_HU - layers[BACKGROUND_HU, voxel])
            tissues[voxel] = Tissue.BOWEL.value
            _remove_fraction(layers, voxel, fraction)
            # Folds and stool make the lumen heterogeneous.
            fold_weight = clamp_unit(abs(ripple + fine / 2) * 3 + style.fluid_threshold / 2)
            fraction = _get_coverage(surface_mm + 1.6 * style.wall_mm, style) * fold_weight
            _add_content(layers, contents, voxel, fraction, int(loops[indices[voxel], TISSUE]))


@compile_kernel
def _render_parenchyma(
    phantom: Phantom,
    body: np.ndarray,
    kidneys: np.ndarray,
    shapes: tuple,
    pyramids: Packing,
    cortex_hu: float,
    style: _Style,
) -> None:
    (layers, _, contents, sides, noise), (_, pyramid_mm, second_pyramid_mm) = phantom, pyramids
    for voxel in range(len(body)):
        if decode_distance_mm(kidneys[voxel, channels.HULL]) > 2 * EXACT_MARGIN_MM:
            continue
        shape = shapes[sides[voxel] - 1]
        parenchyma_mm, truth_mm, hull_mm = _compute_surfaces_mm(kidneys, noise, voxel, shape, style)
        if hull_mm > style.voxel_mm:
            continue
        in_sinus, septum_mm = parenchyma_mm > 0, second_pyramid_mm[voxel] - pyramid_mm[voxel]
        thickness_mm = shape.thickness_mm * (1 + 0.1 * decode_noise(noise[voxel, SURFACE]))
        cavity_mm = hull_mm + thickness_mm + shape.column_depth_mm * clamp_unit(1 - septum_mm / (2 * style.column_mm))
        parenchyma_mm, truth_mm = max(parenchyma_mm, -cavity_mm), max(truth_mm, -cavity_mm)
        native_mm = shape.scale * decode_distance_mm(kidneys[voxel, channels.NATIVE_CYST])
        layers[KIDNEY, voxel] = _get_coverage(truth_mm, style)
        layers[CYST, voxel] = _get_coverage(max(native_mm, parenchyma_mm), style)
        layers[CYST_CORE, voxel] = _get_coverage(max(native_mm, parenchyma_mm) + CYST_WALL_MM, style)
        if shape.keeps_source_hu:
            continue
        inner = _get_coverage(parenchyma_mm + style.capsule_mm, style)
        outer = _get_coverage(parenchyma_mm, style) if style.is_capsule_visible else inner
        urine = shape.is_dilated * max(_get_coverage(hull_mm + style.voxel_mm, style) - outer, 0)
        _remove_fraction(layers, voxel, outer + urine)
        _add_content(layers, contents, voxel, urine, Tissue.PELVIS.value if in_sinus else Tissue.CALYX.value)
        microcysts = style.microcyst_fraction * clamp_unit(decode_noise(noise[voxel, FINE]) / 2 + 0.2)
        fluid = inner * max(_get_coverage(native_mm, style), microcysts)
        _add_content(layers, contents, voxel, fluid, Tissue.CYST.value)
        # A pyramid has its base under the cortex, and narrows towards the sinus.
        column_mm = (style.column_mm - 0.1 * (hull_mm + shape.cortex_mm) - septum_mm) / 2
        medulla = _get_coverage(max(pyramid_mm[voxel], column_mm, hull_mm + shape.cortex_mm) / 1.5, style)
        solid = (inner - fluid) * (1 - style.fibrosis_fraction)
        layers[WALL, voxel], layers[MEDULLA, voxel] = outer - fluid - solid, solid * medulla
        layers[CORTEX, voxel] = solid * (1 - medulla)
        texture = min(max((decode_hu(body[voxel, channels.SOURCE_HU]) - cortex_hu) / 100, -0.5), 0.5)
        depth_mm = -decode_distance_mm(kidneys[voxel, channels.LABEL])
        layers[RENAL_TEXTURE, voxel] = texture * clamp_unit(depth_mm / 3 - 0.5)


@compile_kernel
def _render_fluid(
    phantom: Phantom, kidneys: np.ndarray, shapes: tuple, packing: Packing, spheres: np.ndarray, style: _Style
) -> None:
    (layers, _, contents, sides, noise), (indices, nearest_mm, second_nearest_mm) = phantom, packing
    for voxel in range(len(kidneys)):
        if nearest_mm[voxel] > EXACT_MARGIN_MM:
            continue
        index, shape = indices[voxel], shapes[sides[voxel] - 1]
        radius_mm, tissue, side = spheres[index, RADIUS], int(spheres[index, TISSUE]), int(spheres[index, SIDE])
        parenchyma_mm, truth_mm, hull_mm = _compute_surfaces_mm(kidneys, noise, voxel, shape, style)
        # Adjacent structures indent large cysts only.
        indentation_mm = INDENTATION_FRACTION * max(radius_mm - MAX_ROUND_CYST_RADIUS_MM, 0)
        indentation_mm *= clamp_unit(0.4 + decode_noise(noise[voxel, COARSE]) / 3)
        ripple_mm = min(0.03 * radius_mm, 0.7) * decode_noise(noise[voxel, SURFACE])
        surface_mm = nearest_mm[voxel] + ripple_mm + indentation_mm
        # Adjacent cysts meet in one thin septum.
        septum_mm = (0.6 * style.wall_mm + nearest_mm[voxel] - second_nearest_mm[voxel]) / 2
        lumen_mm = max(surface_mm + style.wall_mm, septum_mm)
        if tissue == Tissue.TUMOUR:
            lumen_mm = surface_mm = surface_mm + LOBULATION_FRACTION * radius_mm * decode_noise(noise[voxel, SURFACE])
        if tissue != Tissue.CYST and tissue != Tissue.TUMOUR:
            lumen = _get_coverage(max(surface_mm, min(style.wall_mm - truth_mm, hull_mm + shape.urine_depth_mm)), style)
            layers[KIDNEY, voxel] *= 1 - lumen
        elif side <= 0:
            lumen = _get_coverage(max(lumen_mm, style.wall_mm - hull_mm), style)
        else:
            lumen, second_mm = _get_coverage(lumen_mm, style), second_nearest_mm[voxel] + indentation_mm
            gap_mm = abs(surface_mm - min(second_mm, parenchyma_mm))
            bridge_mm = max(style.bridge_mm - gap_mm, 0) ** 2 / (4 * style.bridge_mm)
            # The capsule continues over each cyst. CT shows its edge; on MRI it is as dark as the cyst wall.
            capsule_mm = min(surface_mm, second_mm) - style.capsule_mm * style.includes_clefts
            rim_mm = max(parenchyma_mm, -hull_mm - shape.thickness_mm)
            kidney = _get_coverage(min(capsule_mm, rim_mm) - bridge_mm, style)
            added = max(kidney - layers[KIDNEY, voxel], 0)
            if kidney > 0 and parenchyma_mm > -style.voxel_mm:
                sides[voxel] = side
            # Outside the original kidney surface, the wall is too thin to replace all of the surrounding fat.
            outer_wall = added * (1 if style.is_capsule_visible else _get_coverage(surface_mm + 0.6, style))
            wall = 1 - (1 - outer_wall) * (1 - 0.7 * _get_coverage(surface_mm + style.wall_mm / 2, style))
            _remove_fraction(layers, voxel, wall)
            layers[WALL, voxel] += wall
            layers[KIDNEY, voxel] += added
            if tissue == Tissue.CYST:
                layers[CYST, voxel] = max(layers[CYST, voxel], lumen)
                layers[CYST_CORE, voxel] = max(layers[CYST_CORE, voxel], _get_coverage(lumen_mm + CYST_WALL_MM, style))
        _remove_fraction(layers, voxel, lumen)
        _add_content(layers, contents, voxel, lumen, TISSUE_COUNT + index if tissue == Tissue.CYST else tissue)


@compile_kernel
def _render_admixture(
    phantom: Phantom, packing: Packing, spheres: np.ndarray, y_mm: np.ndarray, z_size: int, style: _Style
) -> None:
    layers, noise, (indices, nearest_mm, _) = phantom.layers, phantom.noise, packing
    for voxel in range(len(indices)):
        if nearest_mm[voxel] > 0:
            continue
        index = indices[voxel]
        tissue = int(spheres[index, TISSUE])
        if tissue == Tissue.TUMOUR:
            texture = 0.4 * (decode_noise(noise[voxel, SURFACE]) + decode_noise(noise[voxel, FINE]))
            depth = -nearest_mm[voxel] / (0.5 * spheres[index, RADIUS] + 8)
            layers[ADMIXTURE, voxel] = 0.9 * clamp_unit(texture + depth - style.necrosis_threshold + 0.4)
        elif tissue == Tissue.CYST and (index + 5) % style.level_period == 0:
            level_mm = spheres[index, 1] - 0.15 * (index % 5) * spheres[index, RADIUS]
            layers[ADMIXTURE, voxel] = _get_coverage((y_mm[voxel // z_size % len(y_mm)] - level_mm) / 2, style)
