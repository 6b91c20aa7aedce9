"""Run the forest paper's experiment: 5-fold cross-validation with and without the geodesic channels.

python -m benchmarks.paper_forest
"""

import monai.bundle
import numpy as np
from matplotlib.figure import Figure

from benchmarks.cohorts import WORK_DIRECTORY
from renalkit.tables.table import read_table
from renalkit.utils.bundle_paths import get_bundle_root


def main() -> None:
    config_paths, dice_scores = (
        [str(get_bundle_root() / "configs" / name) for name in ("train_forest.yaml", "paper_forest.yaml")],
        {},
    )
    for use_geodesic in (False, True):
        output_directory = WORK_DIRECTORY / f"paper_forest_{'with' if use_geodesic else 'without'}"
        if not (output_directory / "scores.csv").exists():
            monai.bundle.run(
                "cross_validation",
                config_file=config_paths,
                data_list=WORK_DIRECTORY / "ct.csv",
                output_dir=output_directory,
                geodesic=use_geodesic,
            )
        rows = read_table(output_directory / "scores.csv", ["dice"])
        dice_scores[use_geodesic] = {
            side: np.array([row.get_number("dice") for row in rows if row.get_text("side") == side])
            for side in ("right", "left")
        }
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, side in zip(figure.subplots(1, 2, sharey=True), ("right", "left"), strict=True):
        baseline_dice, geodesic_dice = dice_scores[False][side], dice_scores[True][side]
        print(
            f"{side}: {baseline_dice.mean():.3f} without, {geodesic_dice.mean():.3f} with; "
            f"{(geodesic_dice > baseline_dice).sum()} of {len(baseline_dice)} improved"
        )
        for bar_heights, bar_offset, legend_label in (
            (baseline_dice, -0.2, "CT alone"),
            (geodesic_dice, 0.2, "with geodesic distances"),
        ):
            axes.bar(np.arange(1, len(bar_heights) + 1) + bar_offset, bar_heights, 0.4, label=legend_label)
        axes.set(
            title=f"{side.capitalize()} kidney",
            xlabel="scan",
            ylabel="Dice",
            ylim=(0, 1),
            xticks=range(1, len(baseline_dice) + 1),
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(WORK_DIRECTORY / "paper_forest.png", dpi=100)


if __name__ == "__main__":
    main()
