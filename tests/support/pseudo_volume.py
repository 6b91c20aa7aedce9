"""A real single-slice renal series, thickened into a volume whose middle slice is the real one."""

import numpy as np
from scipy import ndimage
from skimage.draw import polygon2mask

import renalkit

# Model-labelled from the cortical phase, as (x, z) pixels of the canonical slice.
OUTER_CONTOURS = {
    1: "363 186 347 194 334 210 329 226 327 241 313 255 302 280 297 300 301 312 320 314 338 308 358 294 372 273 "
    "384 250 392 222 390 205 378 190",
    2: "165 187 150 191 140 208 133 235 136 260 146 282 162 301 178 319 195 332 210 338 217 330 218 305 213 275 "
    "205 255 196 242 197 222 192 202 180 190",
}
PYRAMIDS = [(315, 290), (345, 277), (365, 253), (355, 214), (157, 270), (173, 296), (195, 312), (170, 210)]
SLICE_MM = 4.0
SLICE_COUNT = 19
# Semi-axis of each kidney perpendicular to the real slice.
HALF_DEPTH_MM = 24.0
# In-plane downsampling factor.
DOWNSAMPLING = 2
# Beyond this many kidney radii, every slice is the real one.
MAX_WARP_RADIUS = 1.5


def rasterize_outer_contours():
    corners = {
        side: np.array(text.split(), float).reshape(-1, 2) / DOWNSAMPLING for side, text in OUTER_CONTOURS.items()
    }
    return {side: polygon2mask((512 // DOWNSAMPLING,) * 2, polygon) for side, polygon in corners.items()}


def build_pseudo_volume(data):
    """Extrude each kidney to an ellipsoid: a voxel takes the pixel at the same direction and radius from its centre."""
    real = renalkit.read_image(data / "scanner_exports" / "ge_renal_dce").to_canonical()
    real = real.crop((slice(None, None, DOWNSAMPLING), slice(None), slice(None, None, DOWNSAMPLING)))
    pixels = np.moveaxis(np.indices(real.grid.shape[::2], float), 0, -1)
    sources = np.repeat(pixels[:, None], SLICE_COUNT, axis=1)
    depths = ((np.arange(SLICE_COUNT) - SLICE_COUNT // 2) * SLICE_MM / HALF_DEPTH_MM)[:, None]
    for mask in rasterize_outer_contours().values():
        offsets = pixels - pixels[mask].mean(axis=0) + 0.01
        in_plane_radius = np.sqrt(
            np.einsum("xza,ab,xzb->xz", offsets, np.linalg.inv(4 * np.cov(pixels[mask].T)), offsets)
        )[:, None]
        solid_radius = np.minimum(np.hypot(in_plane_radius, depths), np.maximum(in_plane_radius, 1.15))
        weight = np.clip((MAX_WARP_RADIUS - in_plane_radius) / (MAX_WARP_RADIUS - 1), 0, 1)
        sources += (weight * (solid_radius / in_plane_radius - 1))[..., None] * offsets[:, None]
    frames = [ndimage.map_coordinates(frame[:, 0], np.moveaxis(sources, -1, 0), order=1) for frame in real.voxels]
    affine = real.affine.copy()
    affine[1, 1] = SLICE_MM
    return renalkit.Image(np.array(frames, np.float32), affine, real.frame_times_s, real.acquisition)


def score_middle_slice(result):
    """Return each kidney's outer-contour Dice, and the counts of `PYRAMIDS` in the mask and in the medulla."""
    mask = result.mask.voxels[:, SLICE_COUNT // 2]
    parts = mask if result.parts is None else result.parts.voxels[:, SLICE_COUNT // 2]
    dices = []
    for side, outer in rasterize_outer_contours().items():
        filled = ndimage.binary_fill_holes(ndimage.binary_closing(mask == side, iterations=4))
        dices.append(2 * (filled & outer).sum() / (filled.sum() + outer.sum()))
    pyramid_indices = tuple((np.array(PYRAMIDS) // DOWNSAMPLING).T)
    return (
        dices,
        np.count_nonzero(mask[pyramid_indices]),
        np.count_nonzero(parts[pyramid_indices] == 2) * (result.parts is not None),
    )
