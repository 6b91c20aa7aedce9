"""A small simulated study for trying the review. Write it with `python -m renalkit.cohort.demo DIRECTORY`."""

import sys
from pathlib import Path

from renalkit.cohort.synthetic_dataset import LIST_NAME, write_abdomen_cohort, write_dce_cohort
from renalkit.tables.table import write_table

COLUMNS = ["case", "subject", "image", "date", "age_years", "height_m", "typical", "simulated"]
# (subject, date, age in years, contrast, kidney volume in mL, growth in percent, seed) of each single-volume scan. The
# automatic mask of the last scan needs correction.
SCANS = [
    ("A", "2024-03-01", 40, "t2", 600, None, 4),
    ("A", "2026-03-01", 42, "t2", 600, 12, 4),
    ("B", "2025-06-10", 55, "ct", 1200, None, 8),
    ("C", "2025-09-22", 33, "t2", 600, None, 2),
]


def write_demo_study(output_directory: Path) -> None:
    rows: list[tuple[object, ...]] = []
    for subject, date, age_years, contrast, kidney_ml, growth_percent, seed in SCANS:
        name = f"{subject}_{date[:4]}"
        write_abdomen_cohort(
            output_directory / name,
            seed=seed,
            contrast=contrast,
            kidney_ml=(kidney_ml, kidney_ml),
            growth_percent=growth_percent,
        )
        rows.append((name, subject, f"{name}/image.nii.gz", date, age_years, 1.75, "yes", "yes"))
    write_dce_cohort(output_directory / "D_2025", seed=7)
    rows.append(("D_2025", "D", "D_2025/image.nii.gz", "2025-11-05", 30, 1.75, None, "yes"))
    write_table(output_directory / LIST_NAME, COLUMNS, [dict(zip(COLUMNS, row, strict=True)) for row in rows])


if __name__ == "__main__":
    write_demo_study(Path(sys.argv[1]))
