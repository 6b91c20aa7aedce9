"""Progress bars of training, which another process can also follow through a file."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from tqdm import tqdm

# Range of the overall progress, in percent, of each task, by the first word of its description. Heuristic.
PROGRESS_RANGES_PERCENT = {"localiser": (5, 25), "patches": (5, 25), "segmenter": (25, 85), "stage": (25, 85)}


class TrainingProgressBar(tqdm):
    """A progress bar that also appends the overall progress, in percent, to `report_path` if that is set."""

    report_path: ClassVar[Path | None] = None

    def display(self, *arguments: Any, **keywords: Any) -> Any:
        range_percent = PROGRESS_RANGES_PERCENT.get(self.desc.partition(" ")[0].rstrip(":"))
        if self.report_path and range_percent and self.total:
            with self.report_path.open("a", encoding="ascii") as file:
                print(round(np.interp(self.n, (0, self.total), range_percent)), file=file)
        return super().display(*arguments, **keywords)


def read_progress_percent(path: Path) -> int:
    """Return the highest progress that a `TrainingProgressBar` has appended to `path`."""
    return max(map(int, path.read_text("ascii").split()), default=0)
