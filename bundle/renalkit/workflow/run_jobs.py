"""Run several of the bundle's jobs in one process, because MONAI's startup can take longer than a short job.

    python -m renalkit.workflow.run_jobs JOBS.json PROGRESS.txt

JOBS.json lists each job's keyword arguments to `monai.bundle.run`. If a job fails, the remaining jobs do not run.
The progress of training is appended to PROGRESS.txt.
"""

import sys
from pathlib import Path

import monai.bundle

from renalkit.threads import release_freed_memory
from renalkit.utils.text_io import read_json
from renalkit.workflow.progress import TrainingProgressBar

if __name__ == "__main__":
    TrainingProgressBar.report_path = Path(sys.argv[2])
    for arguments in read_json(Path(sys.argv[1])):
        monai.bundle.run(**arguments)
        release_freed_memory()
