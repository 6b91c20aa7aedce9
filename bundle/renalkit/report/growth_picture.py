"""A coronal picture of where each kidney grew between two visits."""

from collections.abc import Mapping

import numpy as np
from PIL import Image as Picture
from PIL import ImageDraw, ImageFont

from renalkit.imaging.geometry import SIDE_COLOURS, SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.resample import sample_points
from renalkit.measure.registration import KidneyRegistration
from renalkit.report.viewer_data import encode_jpeg

SCALE_LIMIT_PERCENT = 30  # the local change in volume at both ends of the colour scale
GROWTH_COLOURS = np.array([(40, 110, 255), (255, 255, 255), (255, 40, 20)])  # of shrinkage, no change and growth
# Heuristic values.
HEIGHT_PIXELS = 360
MAX_OPACITY = 0.7
WINDOW_PERCENTILES = (1, 99.5)
JPEG_QUALITY = 80


def render_growth_picture(registrations: Mapping[int, KidneyRegistration], later_scan: Image) -> str:
    """Return a base64 JPEG of each kidney's largest coronal section in the later scan, tinted by its local growth."""
    indices = {side: entry.weights.sum(axis=(0, 2)).argmax() for side, entry in registrations.items()}
    heights_mm = {side: np.ptp(entry.points_mm[:, 2].mean(axis=0)) for side, entry in registrations.items()}
    panels = {
        side: _render_kidney(
            entry, later_scan, indices[side], HEIGHT_PIXELS * heights_mm[side] / max(heights_mm.values())
        )
        for side, entry in registrations.items()
    }
    montage, left_pixel = Picture.new("RGB", (sum(panel.width for panel in panels.values()), HEIGHT_PIXELS)), 0
    for side, panel in sorted(panels.items()):
        montage.paste(panel, (left_pixel, (HEIGHT_PIXELS - panel.height) // 2))
        change_percent = 100 * (np.divide(*registrations[side].kidney_volumes_ml[::-1]) - 1)
        text, font = f"{SIDE_NAMES[side].title()} {change_percent:+.1f}%", ImageFont.load_default(20)
        ImageDraw.Draw(montage).text(
            (left_pixel + 6, 4), text, SIDE_COLOURS[side], font, stroke_width=2, stroke_fill="black"
        )
        left_pixel += panel.width
    return encode_jpeg(montage, quality=JPEG_QUALITY)


def _render_kidney(
    registration: KidneyRegistration, scan: Image, index: np.intp, height_pixels: float
) -> Picture.Image:
    earlier_ml, later_ml = registration.volumes_ml[:, :, index]
    size = max(round(height_pixels * earlier_ml.shape[0] / earlier_ml.shape[1]), 1), max(round(height_pixels), 1)

    def enlarge(section: np.ndarray) -> np.ndarray:
        """Resize an (x, z) section, with the patient's right on the left and superior at the top."""
        return np.asarray(
            Picture.fromarray(section.T[::-1, ::-1].astype(np.float32)).resize(size, Picture.Resampling.BILINEAR)
        )

    values = sample_points(scan, np.stack([enlarge(axis_mm) for axis_mm in registration.points_mm[1, :, :, index]]))
    grey = np.interp(values, np.percentile(values, WINDOW_PERCENTILES), (0, 255))[..., None]
    change = np.clip(enlarge(100 * (later_ml / np.maximum(earlier_ml, 1e-9) - 1)) / SCALE_LIMIT_PERCENT, -1, 1)[
        ..., None
    ]
    opacity = MAX_OPACITY * abs(change) * (enlarge(registration.weights[:, index]) > 0.5)[..., None]
    colours = np.where(change > 0, GROWTH_COLOURS[-1], GROWTH_COLOURS[0])
    return Picture.fromarray((grey + opacity * (colours - grey)).astype(np.uint8))
