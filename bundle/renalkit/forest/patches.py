"""The working grids on which the forest classifies voxels."""

from dataclasses import dataclass

import numpy as np

from renalkit.imaging.geometry import LEFT, RIGHT, Grid
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample, shrink
from renalkit.imaging.slice_outline import Outlines, SliceOutline
from renalkit.transforms.base import DictTransform, Item, LazyPreprocessedImage
from renalkit.utils.errors import require, require_between

DEFAULT_SPAN_HU = 400.0  # window width that [0, 1] represents when the intensity transforms define no window


@dataclass(eq=False)
class Patch:
    """A scan on a working grid. Class 0 is background and class n is the kidney `sides[n - 1]`.

    Lengths in settings apply at `scale` 1 and are proportional to `scale`. Channels are in [0, 1]; the first is the
    scan, whose range represents `span_hu`. `scanned` is true inside the scan's field of view.
    """

    grid: Grid
    scale: float
    sides: tuple[int, ...]
    outlines: Outlines
    scanned: np.ndarray
    channels: list[np.ndarray]
    span_hu: float = DEFAULT_SPAN_HU

    @property
    def spacing_mm(self) -> np.ndarray:
        return self.grid.spacing_mm / self.scale

    def get_seeds(self, side: int, margin_mm: float = 0) -> np.ndarray:
        seeds = np.zeros(self.grid.shape, bool)
        for outline in self.outlines.get(side, []):
            seeds |= outline.get_seeds(self.grid, margin_mm * self.scale)
        return seeds


@dataclass(frozen=True)
class PatchExtractor(DictTransform):
    """Convert a scan's `LazyPreprocessedImage` to a `Patch` for the item's `sides` and their `outlines`."""

    spacing_mm: float = 2.0

    def __post_init__(self) -> None:
        require_between("spacing_mm", self.spacing_mm, 0.5, 20)

    def group_sides(self, sides: list[int]) -> list[tuple[int, ...]]:
        """Return the sides that each patch contains."""
        raise NotImplementedError

    def make_grid(self, scan: Grid, outlines: Outlines, sides: tuple[int, ...], zoom: float) -> tuple[Grid, float]:
        """Return the patch's grid and its scale.

        Args:
            scan: Grid of the scan.
            outlines: Slice outlines by side.
            sides: The kidneys that the patch contains.
            zoom: Factor on the physical size of a patch that is sized by its outline.
        """
        raise NotImplementedError

    def apply(self, image: LazyPreprocessedImage, item: Item) -> Patch:
        outlines = {side: side_outlines for side, side_outlines in item["outlines"].items() if side in item["sides"]}
        grid, scale = self.make_grid(image.grid, outlines, item["sides"], item["zoom"])
        intensities = resample(shrink(image.get_region(grid), grid.spacing_mm), grid)[0]
        # The affine of a single voxel that covers the whole scan.
        affine = image.grid.affine @ np.diag([*image.grid.shape, 1])
        affine[:3, 3] = image.grid.get_corners_mm().mean(axis=0)
        scanned = resample(Image(np.ones((1, 1, 1), np.float32), affine), grid, outside=0) > 0
        return Patch(grid, scale, item["sides"], outlines, scanned, [intensities.clip(0, 1)], item["span_hu"])


@dataclass(frozen=True)
class WholeVolumed(PatchExtractor, serialized_name="WholeVolumed"):
    """Extract one patch that covers the whole scan, with a class for each kidney, as in the paper."""

    def group_sides(self, sides: list[int]) -> list[tuple[int, ...]]:
        return [(RIGHT, LEFT)]

    def make_grid(self, scan: Grid, outlines: Outlines, sides: tuple[int, ...], zoom: float) -> tuple[Grid, float]:
        lower_mm, upper_mm = scan.get_bounds_mm()
        shape = np.ceil((upper_mm - lower_mm) / self.spacing_mm - 1e-3)
        return Grid.from_box((lower_mm + upper_mm) / 2, shape * self.spacing_mm, shape), 1


@dataclass(frozen=True)
class AroundEachKidneyd(PatchExtractor, serialized_name="AroundEachKidneyd"):
    """Extract a patch per kidney, sized by its outline. Left kidneys are mirrored, so both sides train one forest."""

    shape: tuple[int, int, int] = (64, 64, 96)
    # Spatial SD of a normal adult kidney along the patient's x, y and z axes. It defines scale 1.
    usual_spread_mm: tuple[float, float, float] = (14.5, 15.5, 27.0)
    # A kidney with over `contact_voxels` voxels on the patch's border is predicted again in a patch enlarged by this
    # factor, at most `most_growths` times.
    growth: float = 1.3
    most_growths: int = 4
    contact_voxels: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require(np.shape(self.shape) == (3,), "shape", self.shape, "three voxel counts")
        for size in self.shape:
            require_between("each of shape", size, 8, 256, is_integer=True)

    def group_sides(self, sides: list[int]) -> list[tuple[int, ...]]:
        return [(side,) for side in sides]

    def make_grid(self, scan: Grid, outlines: Outlines, sides: tuple[int, ...], zoom: float) -> tuple[Grid, float]:
        largest_outline = max(outlines[sides[0]], key=self._compute_scale)
        scale = zoom * self._compute_scale(largest_outline)
        size_mm = np.multiply(self.shape, self.spacing_mm * scale) * [1 if sides[0] == RIGHT else -1, 1, 1]
        return Grid.from_box(largest_outline.points_mm.mean(axis=0).round(3), size_mm.round(3), self.shape), scale

    def _compute_scale(self, outline: SliceOutline) -> float:
        """Return the size of `outline` relative to a normal kidney's central section in the same orientation."""
        reference_variance_mm2 = np.square(self.usual_spread_mm) @ (1 - outline.normal**2)
        return float(np.sqrt(outline.points_mm.var(axis=0).sum() / reference_variance_mm2))
