"""The served model of each task. The selection persists across restarts."""

from pathlib import Path

from renalkit.imaging.image import Image
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.model_registry import SEGMENTER_NAMES, open_model, select_default_model
from renalkit.utils.atomic_io import PathLike, write_json
from renalkit.utils.bundle_paths import get_bundled_model_path
from renalkit.utils.text_io import read_json


class ActiveModels:
    """Maps each task name to its loaded model. Any model type can serve any task."""

    def __init__(self, output_dir: Path, model_paths: dict[str, str | None]) -> None:
        self._state_path = output_dir / "served.json"
        self._promoted_paths = read_json(self._state_path) if self._state_path.is_file() else {}
        paths: dict[str, PathLike] = {name: output_dir / path for name, path in self._promoted_paths.items()}
        paths |= {name: path for name, path in model_paths.items() if path}
        self.loaded = {name: open_model(paths.get(name) or get_bundled_model_path(name)) for name in SEGMENTER_NAMES}

    def promote(self, name: str, path: Path) -> None:
        """Serve the model file at `path` for the task `name`, and record it in served.json."""
        self.loaded[name] = open_model(path)
        self._promoted_paths[name] = path.relative_to(self._state_path.parent).as_posix()
        write_json(self._state_path, self._promoted_paths)

    def select_for_scan(self, scan: Image) -> Model:
        """Return the first model that accepts `scan`, preferring user-supplied or trained models to bundled ones."""
        names = [name for name, model in self.loaded.items() if model.accepts_scan(scan)]
        names.sort(key=lambda name: self.loaded[name].card.path == get_bundled_model_path(name))
        return self.loaded[names[0] if names else select_default_model(scan.frames)]
