"""Earlier releases, as peers."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE_COMMITS = {"0.1.0": "fa2db7d", "0.2.0": "ff3b463"}


def unpack_release(version: str, directory: Path) -> Path:
    """Extract a release's tree from git into `directory`, unless it is already there, and return that directory."""
    if not (directory / "bundle").is_dir():
        directory.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMITS[version]], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=directory, check=True)
    return directory
