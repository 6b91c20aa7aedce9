"""Render the self-contained HTML pages of a case and a cohort."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from markupsafe import Markup
from nibabel.orientations import io_orientation
from PIL import Image as Picture

from renalkit.imaging.bolus import require_frame_times_s
from renalkit.imaging.geometry import CORONAL, PLANE_NAMES, SIDE_NAMES, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.substructures import Part
from renalkit.qc.flags import NEEDS_REVIEW_CODES
from renalkit.report import charts, display_labels
from renalkit.report.growth_picture import GROWTH_COLOURS, SCALE_LIMIT_PERCENT
from renalkit.report.slice_rendering import MAP_COLOURS, PART_COLOURS, SliceRenderer
from renalkit.report.viewer_data import ViewerVolume, encode_jpeg

if TYPE_CHECKING:
    from renalkit.measure.renogram import Renogram

STATIC_DIR = Path(__file__).with_name("static")
MAX_VIEWER_VOXELS = 20e6  # summed over frames; it limits a report to a few MB
VIEWER_JPEG_QUALITY = 75  # also limits the size of a report
FIGURE_JPEG_QUALITY = 80  # heuristic
GFR_SCALE_QUANTILE = 0.99  # of the positive GFR map values, at the maximum of the colour scale; heuristic

# The viewer's modules, each after those that it imports.
VIEWER_MODULES = ("stack.js", "slice.js", "surface.js", "pane.js", "gestures.js", "viewer.js")


def _read_viewer_script() -> Markup:
    """Return the viewer's modules as one, for a page that is a single file."""
    source = "\n".join((STATIC_DIR / name).read_text("utf-8") for name in VIEWER_MODULES)
    return Markup(re.sub(r"^import [^;]*;\n", "", source, flags=re.MULTILINE))


_encode_figure = partial(encode_jpeg, quality=FIGURE_JPEG_QUALITY, subsampling=0)
templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters["number"] = lambda value, digits=0: (
    "\N{EN DASH}" if not isinstance(value, int | float) else f"{value:,.{digits}f}"
)
templates.filters["signed"] = lambda value: "\N{EN DASH}" if value is None else f"{round(value, 1) + 0:+.1f}"
templates.filters["prose"] = display_labels.format_prose
templates.globals |= {
    "chart_layout": charts,
    "display_labels": display_labels,
    "NEEDS_REVIEW_CODES": NEEDS_REVIEW_CODES,
    "side_colours": {name: charts.get_side_colour(side) for side, name in SIDE_NAMES.items()},
    "map_colours": [f"rgb({red},{green},{blue})" for red, green, blue in MAP_COLOURS],
    "growth_colours": [f"rgb({red},{green},{blue})" for red, green, blue in GROWTH_COLOURS],
    "growth_limit_percent": SCALE_LIMIT_PERCENT,
    "cyst_colour": "rgb({},{},{})".format(*PART_COLOURS[Part.CYST]),
    "read_viewer_script": _read_viewer_script,
    "read_static_file": lambda name: Markup((STATIC_DIR / name).read_text("utf-8")),
}


@dataclass(frozen=True, eq=False)
class ReportView:
    """Renders a case's results for the report page and the review page."""

    report: dict[str, Any]
    scan: Image
    mask: Image
    parts: Image | None = None
    renogram: "Renogram | None" = None
    growth_picture: str | None = None
    organs: Image | None = None

    @cached_property
    def renderer(self) -> SliceRenderer:
        return SliceRenderer.from_scan(self.scan, self.mask, parts=self.parts)

    @cached_property
    def overview(self) -> Picture.Image:
        return self.renderer.render_overview()

    @cached_property
    def viewer_data(self) -> dict[str, Any]:
        """The encoded slices and layers for the page's JavaScript viewer."""
        volume = ViewerVolume.from_scan(self.scan, self.mask, MAX_VIEWER_VOXELS)
        aorta_mm = self.renogram.aorta_mm if self.renogram else None
        return volume.encode_slices(VIEWER_JPEG_QUALITY) | {"layers": self.encode_layers(volume, aorta_mm)}

    def encode_layers(self, volume: ViewerVolume, aorta_mm: np.ndarray | None) -> dict[str, Any]:
        """Encode the labels and GFR map on the grid of `volume`. `aorta_mm` holds (n, 3) world coordinates."""
        labels, gfr_map = volume.encode_labels(self.mask, self.parts, self.organs, aorta_mm), self._normalised_gfr_map
        return labels | {"map": gfr_map and volume.encode_overlay(gfr_map[0])}

    def render_numbers(self) -> str:
        """Return the flags, tables and charts as an HTML fragment."""
        return templates.get_template("numbers.html").render(self.figures)

    def render_page(self, title: str, case_directory_name: str | None = None) -> str:
        """Return the case's HTML page.

        Pass `case_directory_name` if the parent directory contains a cohort index, to add navigation links.
        """
        return templates.get_template("case.html").render(
            self.figures,
            title=title,
            case_directory_name=case_directory_name,
            scan_name=Path(*Path(self.scan.name).parts[-2:]).as_posix(),
            overview=_encode_figure(self.overview),
            stack=self.viewer_data,
        )

    @cached_property
    def _normalised_gfr_map(self) -> tuple[Image, float] | None:
        """The GFR map divided by the maximum of its colour scale, and that maximum in mL/min per mL."""
        gfr_map = self.renogram and self.renogram.gfr_map
        if not gfr_map or not len(positive_values := gfr_map.voxels[gfr_map.voxels > 0]):
            return None
        scale_max = float(np.quantile(positive_values, GFR_SCALE_QUANTILE))
        return gfr_map.replace_voxels(gfr_map.voxels / np.float32(scale_max)), scale_max

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The template context of numbers.html: the report, image panels and charts."""
        report, renogram, panels = self.report, self.renogram, list[dict[str, Any]]()
        chart_list = charts.build_renogram_charts(renogram) if renogram else []
        if report["mayo_growth_percent_per_year"] is not None:
            chart_list.append(charts.build_mayo_chart(report["patient"]["age_years"], report["httkv_ml_m"]))
        if renogram and renogram.aorta_mm is not None:
            peak_s = renogram.columns["time_s"][renogram.columns["aorta"].argmax()]
            first_pass = self.scan.replace_voxels(self.scan.voxels[require_frame_times_s(self.scan) == peak_s][0])
            position_mm = float(np.median(renogram.aorta_mm[:, CORONAL]))
            renderer = SliceRenderer.from_scan(first_pass, self.mask, extra_points_mm=renogram.aorta_mm)
            slice_image = renderer.render_slice(CORONAL, position_mm, None, renogram.aorta_mm)
            title = "First pass: the aortic curve's voxels in red"
            panels.append({"title": title, "jpeg": _encode_figure(slice_image)})
        if self._normalised_gfr_map:
            gfr_map, scale_max = self._normalised_gfr_map
            overlay = gfr_map.crop(find_bounding_box(gfr_map.voxels, 1))
            slice_image = self.renderer.render_slice(CORONAL, self.renderer.find_largest_slice_mm(CORONAL), overlay)
            panels.append({"title": "GFR map", "jpeg": _encode_figure(slice_image), "scale_max": scale_max})
        context = {"report": report, "panels": panels, "charts": chart_list, "growth_picture": self.growth_picture}
        return context | {"plane_names": [PLANE_NAMES[int(axis)] for axis in io_orientation(self.scan.affine)[:, 0]]}


def compile_case_page() -> None:
    """Compile the case templates into Jinja's cache. This can run concurrently with image rendering."""
    for name in ("base", "case", "numbers", "summary", "review", "flags", "mayo", "growth", "viewer"):
        templates.get_template(f"{name}.html")


def replace_page_sections(page: str, title: str, names: Sequence[str], **context: Any) -> str | None:
    """Return the case page `page` with `title`, and with the sections `names` rendered anew from `context`.

    The result is None if the page lacks such a section.
    """
    replacements: dict[str, str] = {
        "<title>.*?</title>": Markup("<title>{} - renalkit</title>").format(title),
        '<style id="print-header">.*?</style>': display_labels.format_print_header(title),
        "<h1>.*?</h1>": Markup("<h1>{}</h1>").format(title),
        **{
            f'<section id="{name}">.*?</section>': templates.get_template(f"{name}.html").render(context)
            for name in names
        },
    }
    for pattern, replacement in replacements.items():
        if not (match := re.search(pattern, page, re.DOTALL)):
            return None
        page = page[: match.start()] + str(replacement) + page[match.end() :]
    return page


def render_failure_page(title: str, error: str) -> str:
    return templates.get_template("failed.html").render(title=title, error=error)


def is_urgent(row: dict[str, Any]) -> bool:
    """Return whether a row of summary.csv needs attention.

    Flags on an accepted mask do not count, because the reader has inspected what they refer to.
    """
    is_flagged = row["doubtful"] == "yes" or "no_gfr" in (row["flags"] or "").split()
    return bool(
        row["status"] == "failed" or row["changed_after_review"] or (is_flagged and row["review"] != "accepted")
    )


def render_index_page(rows: list[dict[str, Any]], subjects: Sequence[dict[str, Any]] = ()) -> str:
    """Return the cohort's HTML index: failed cases, then urgent ones, then the rest.

    A subject's dated cases stay together, in order of date. Undated ones are in order of ascending confidence.
    """
    rows = [row | {"urgent": is_urgent(row)} for row in rows]
    urgent_subjects = {row["subject"] for row in rows if row["urgent"] and row["date"] and row["status"] != "failed"}

    def get_sort_key(row: dict[str, Any]) -> tuple[Any, ...]:
        if row["date"]:
            return (
                row["status"] != "failed",
                row["subject"] not in urgent_subjects,
                2,
                row["subject"] or "",
                row["date"],
            )
        return row["status"] != "failed", not row["urgent"], row["confidence"] or 0, "", ""

    rows.sort(key=get_sort_key)
    subjects = [
        subject for subject in subjects if subject["scans"] > 1 and (subject["visits"] > 1 or subject["left_out"])
    ]
    chart_list = []
    for subject in (subject for subject in subjects if subject["growth"]):
        rates = subject["registered_growth_percent_per_year"], subject["growth_percent_per_year"]
        title = f"{subject['subject']}: {next(rate for rate in rates if rate is not None):+.1f}% a year"
        chart_list.append(replace(charts.build_growth_chart(subject["growth"]["visits"]), title=title))
    return templates.get_template("index.html").render(title="Cohort", rows=rows, subjects=subjects, charts=chart_list)


def render_comparison_page(
    names: list[str],
    summary: list[dict[str, Any]],
    volume_pairs: dict[str, list[dict[str, Any]]],
    unpaired_cases: list[str],
) -> str:
    """Return the HTML page on the agreement between two sets of masks.

    Args:
        names: Names of the first and the second set.
        summary: Agreement statistics, one entry per item of `volume_pairs`, in the same order.
        volume_pairs: For each compared quantity, rows with `case`, `first_ml` and `second_ml`, single kidneys first.
        unpaired_cases: Names of the cases that are in only one set.
    """
    quantities = zip(volume_pairs.values(), summary, strict=True)
    chart_list = [charts.build_bland_altman_chart(rows, statistics) for rows, statistics in quantities]
    template = templates.get_template("comparison.html")
    kidneys = sorted(next(iter(volume_pairs.values())), key=lambda row: row["dice"])
    context = {"names": names, "unpaired": unpaired_cases, "summary": summary, "kidneys": kidneys}
    return template.render(context, title="Agreement", charts=chart_list)
