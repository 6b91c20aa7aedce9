"""Chart geometry as plain values, which the chart.html template renders as SVG."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from renalkit.imaging.geometry import SIDE_COLOURS, SIDE_NAMES
from renalkit.measure import mayo
from renalkit.measure.growth import DAYS_PER_YEAR
from renalkit.tables.date_parsing import parse_date

if TYPE_CHECKING:
    from renalkit.measure.frame_selection import FrameSelection
    from renalkit.measure.gfr import RenalFunction
    from renalkit.measure.renogram import Renogram

# The SVG view box, and the edges of the plot area in pixels from its top left corner.
WIDTH_PIXELS = 440
HEIGHT_PIXELS = 270
PLOT_LEFT = 56
PLOT_RIGHT = WIDTH_PIXELS - 12
PLOT_TOP = 10
PLOT_BOTTOM = HEIGHT_PIXELS - 40
PRIMARY_COLOUR = "#222"  # text and main lines
SECONDARY_COLOUR = "#999"  # reference and secondary lines
HIGHLIGHT_COLOUR = "#c22"  # data points and the aortic curve

# Heuristic limits.
MIN_PATLAK_PLASMA_FRACTION = 0.02  # of the peak; below it, the Patlak plot's ratios are noise
DENSE_POINT_COUNT = 50  # a Bland-Altman plot with this many points uses small markers
LABELLED_POINT_COUNT = 3  # of a Bland-Altman plot, farthest from the bias; the others have tooltips
MAX_TICK_INTERVALS = 7


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    log_y: bool = False
    marks: list[dict[str, Any]] = field(default_factory=list)

    def add_mark(self, mark_type: str, x: ArrayLike, y: ArrayLike, colour: str, text: str = "") -> None:
        """Append a mark, converting its data coordinates to pixels and dropping NaN points.

        Args:
            mark_type: "line", "dots" (small markers), "point" (large markers), "text" or "label" (beside a marker).
            x: Scalar or (n,) values, in the units of `x_range`.
            y: Scalar or (n,) values, in the units of `y_range`.
            colour: CSS colour.
            text: Content of a text or a label, or a marker's tooltip.
        """
        points = np.column_stack([self._to_pixel_x(np.atleast_1d(x)), self._to_pixel_y(np.atleast_1d(y))]).round(1)
        points = points[np.isfinite(points).all(axis=1)]
        self.marks.append({"kind": mark_type, "points": points.tolist(), "colour": colour, "text": text})

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        return [(round(float(self._to_pixel_x(value)), 1), f"{value:g}") for value in _compute_ticks(*self.x_range)]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        values = np.outer([100, 1000, 10_000], [1, 2, 5]).ravel() if self.log_y else _compute_ticks(*self.y_range)
        values = values[(self.y_range[0] <= values) & (values <= self.y_range[1])]
        return [(round(float(self._to_pixel_y(value)), 1), f"{value:g}") for value in values]

    def _to_pixel_x(self, values: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(values, float), self.x_range, (PLOT_LEFT, PLOT_RIGHT))

    def _to_pixel_y(self, values: ArrayLike) -> np.ndarray:
        scale: Any = np.log if self.log_y else np.asarray
        return np.interp(scale(values), scale(self.y_range), (PLOT_BOTTOM, PLOT_TOP))


def get_side_colour(side: int) -> str:
    return "#{:02x}{:02x}{:02x}".format(*SIDE_COLOURS[side])


def build_mayo_chart(age_years: float, httkv_ml_m: float) -> Chart:
    ages_years = np.linspace(*mayo.AGES_YEARS, 66)
    y_range = (min(100, 0.8 * httkv_ml_m), 20_000)
    chart = Chart("Mayo class", "age, years", "htTKV, mL/m", mayo.AGES_YEARS, y_range, log_y=True)
    for limit_percent in mayo.LIMITS_PERCENT:
        chart.add_mark("line", ages_years, mayo.predict_httkv_ml_m(limit_percent, ages_years), SECONDARY_COLOUR)
    for class_index, class_name in enumerate(mayo.CLASSES):
        chart.add_mark("text", 64, mayo.predict_httkv_ml_m(1.5 * class_index + 0.6, 64), PRIMARY_COLOUR, class_name)
    chart.add_mark("point", age_years, httkv_ml_m, HIGHLIGHT_COLOUR)
    return chart


def build_growth_chart(visits: list[dict[str, Any]]) -> Chart:
    years = np.array([parse_date(visit["date"]).toordinal() for visit in visits]) / DAYS_PER_YEAR
    years, volumes_ml = years - years[0], [visit["total_volume_ml"] for visit in visits]
    x_label = f"years from {visits[0]['date']}"
    chart = Chart("Total volume", x_label, "mL", (0, 1.05 * years[-1]), (0.8 * min(volumes_ml), 1.15 * max(volumes_ml)))
    changes = 1 + np.array([visit["registered_change_percent"] for visit in visits], float) / 100
    if (is_registered := np.isfinite(changes)).any():
        changes = changes[is_registered]
        registered_ml = changes * np.median(np.array(volumes_ml)[is_registered] / changes)
        chart.add_mark("line", years[is_registered], registered_ml, PRIMARY_COLOUR)
        chart.add_mark("text", 0.05 * years[-1], 1.1 * max(volumes_ml), PRIMARY_COLOUR, "line: by registration")
    chart.add_mark("point", years, volumes_ml, HIGHLIGHT_COLOUR)
    chart.add_mark("text", 0.55 * years[-1], 1.1 * max(volumes_ml), HIGHLIGHT_COLOUR, "dots: each mask")
    return chart


def build_bland_altman_chart(rows: list[dict[str, Any]], statistics: dict[str, Any]) -> Chart:
    """Plot each row's `second_ml - first_ml` against their mean, with the bias and limits from `statistics`."""
    first_ml, second_ml = [row["first_ml"] for row in rows], [row["second_ml"] for row in rows]
    means_ml, differences_ml = np.mean([first_ml, second_ml], axis=0), np.subtract(second_ml, first_ml)
    levels_ml = {name: statistics[f"{name}_ml"] for name in ("lower_limit", "bias", "upper_limit")}
    y_limit_ml = 1.15 * max(*np.abs(differences_ml), *(abs(level or 0) for level in levels_ml.values()), 1)
    title, x_range_ml = f"Bland-Altman plot of {statistics['of']}", (0, 1.1 * means_ml.max())
    chart = Chart(title, "mean, mL", "difference, mL", x_range_ml, (-y_limit_ml, y_limit_ml))
    for index, (name, level_ml) in enumerate(levels_ml.items()):
        if level_ml is not None:
            chart.add_mark("line", x_range_ml, [level_ml] * 2, PRIMARY_COLOUR if name == "bias" else SECONDARY_COLOUR)
            label = f"{name.replace('_', ' ')} {level_ml:+.1f}"
            label_x_ml = (0.02 + index / len(levels_ml)) * x_range_ml[1]  # Staggered, as the lines may coincide.
            chart.add_mark("text", label_x_ml, level_ml + 0.02 * y_limit_ml, PRIMARY_COLOUR, label)
    labelled_indices = np.argsort(-abs(differences_ml - statistics["bias_ml"]))[:LABELLED_POINT_COUNT]
    for index, (row, mean_ml, difference_ml) in enumerate(zip(rows, means_ml, differences_ml, strict=True)):
        name = " ".join(filter(None, (row["case"], row.get("side"))))
        chart.add_mark(
            "point" if len(rows) < DENSE_POINT_COUNT else "dots", mean_ml, difference_ml, HIGHLIGHT_COLOUR, name
        )
        if index in labelled_indices and difference_ml:
            chart.add_mark("label", mean_ml, difference_ml, PRIMARY_COLOUR, name)
    return chart


def build_renogram_charts(renogram: "Renogram") -> list[Chart]:
    """Return charts of the model fits and the Patlak plot, if available, and of every raw signal curve."""
    function, columns, selection = renogram.function, renogram.columns, renogram.frame_selection
    motion_charts = [_build_motion_chart(selection)] if selection and selection.build_notes() else []
    if not columns:
        return motion_charts
    times_s = columns["time_s"]

    def build_signal_charts(title: str, lines: dict[str, tuple[str, str]]) -> list[Chart]:
        """Return one chart, or none if no column exists. `lines` maps a column name to its (label, colour)."""
        lines = {column: line for column, line in lines.items() if column in columns}
        if not lines:
            return []
        chart = _create_autoscaled_chart(title, "signal", times_s, [columns[column] for column in lines])
        for line_index, (column, (label, colour)) in enumerate(lines.items()):
            chart.add_mark("line", times_s, columns[column], colour)
            chart.add_mark("text", times_s[-1] * (0.3 + 0.24 * line_index), 0.05 * chart.y_range[1], colour, label)
        return [chart]

    if function.kidneys:
        charts = _build_fit_charts(function, times_s)
    else:
        charts = build_signal_charts("Aorta", {"aorta": ("", HIGHLIGHT_COLOUR)})
    for side, name in SIDE_NAMES.items():
        colours = {"kidney": get_side_colour(side), "cortex": PRIMARY_COLOUR, "medulla": SECONDARY_COLOUR}
        kidney_lines = {f"{name}_{part}": (part, colour) for part, colour in colours.items()}
        charts += build_signal_charts(f"{name.title()} kidney", kidney_lines)
    pelvis_lines = {f"{name}_pelvis": (name, get_side_colour(side)) for side, name in SIDE_NAMES.items()}
    return charts + build_signal_charts("Drainage of the pelvis", pelvis_lines) + motion_charts


def _build_motion_chart(selection: "FrameSelection") -> Chart:
    times_s, displacements_mm, is_excluded = selection.times_s, selection.displacements_mm, ~selection.is_usable
    chart = _create_autoscaled_chart("Movement of the patient", "mm", times_s, [displacements_mm, 0 * times_s + 1])
    chart.add_mark("line", times_s, displacements_mm, PRIMARY_COLOUR)
    if is_excluded.any():
        chart.add_mark("point", times_s[is_excluded], displacements_mm[is_excluded], HIGHLIGHT_COLOUR)
        chart.add_mark("text", 0.6 * times_s[-1], 0.05 * chart.y_range[1], HIGHLIGHT_COLOUR, "dots: left out")
    return chart


def _create_autoscaled_chart(
    title: str, y_label: str, x: np.ndarray, lines: list[np.ndarray], x_label: str = "time, s"
) -> Chart:
    low, high = min(float(np.min(lines)), 0), float(np.max(lines))
    return Chart(title, x_label, y_label, (0, float(x.max())), (low, low + 1.08 * (high - low) + 1e-9))


def _build_fit_charts(function: "RenalFunction", times_s: np.ndarray) -> list[Chart]:
    from renalkit.measure.kinetics import integrate_curve

    y_label, is_weighted, plasma_per_s = "rise in 1/T1, 1/s", function.weights > 0, function.plasma_per_s
    tissues = function.tissues_per_s
    tissue_chart = _create_autoscaled_chart("Kidneys (dots) and fits (lines)", y_label, times_s, [*tissues.values()])
    for side, tissue_per_s in tissues.items():
        tissue_chart.add_mark("dots", times_s, tissue_per_s, colour := get_side_colour(side))
        if side in function.kidneys:
            tissue_chart.add_mark("line", times_s[is_weighted], function.kidneys[side].fit.fitted[is_weighted], colour)
        label_position = times_s[-1] * (0.45 + 0.2 * side), 0.08 * tissue_chart.y_range[1]
        tissue_chart.add_mark("text", *label_position, colour, SIDE_NAMES[side])
    aorta_chart = _create_autoscaled_chart("Aortic plasma", y_label, times_s, [plasma_per_s])
    aorta_chart.add_mark("line", times_s, plasma_per_s, HIGHLIGHT_COLOUR)
    has_plasma = plasma_per_s > MIN_PATLAK_PLASMA_FRACTION * plasma_per_s.max()
    is_plotted = (is_weighted | function.patlak_frames) & has_plasma
    if not function.patlak_lines or not (is_fitted := function.patlak_frames[is_plotted]).any():
        return [tissue_chart, aorta_chart]
    patlak_time_s = integrate_curve(times_s, plasma_per_s)[is_plotted] / plasma_per_s[is_plotted]
    ratios = {side: tissue_per_s[is_plotted] / plasma_per_s[is_plotted] for side, tissue_per_s in tissues.items()}
    patlak_chart = _create_autoscaled_chart(
        "Patlak plot", "kidney / plasma", patlak_time_s, list(ratios.values()), "plasma's integral / plasma, s"
    )
    for side, (slope_per_s, intercept) in function.patlak_lines.items():
        patlak_chart.add_mark("dots", patlak_time_s, ratios[side], get_side_colour(side))
        endpoints_s = np.array([patlak_time_s[is_fitted].min(), patlak_time_s[is_fitted].max()])
        patlak_chart.add_mark("line", endpoints_s, intercept + slope_per_s * endpoints_s, get_side_colour(side))
    return [tissue_chart, aorta_chart, patlak_chart]


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return the ticks in [low, high], at a step of 1, 2 or 5 times a power of 10."""
    steps = 10 ** np.floor(np.log10((high - low) / MAX_TICK_INTERVALS)) * np.array([1, 2, 5, 10])
    step = steps[np.argmax(steps >= (high - low) / MAX_TICK_INTERVALS)]
    return np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0
