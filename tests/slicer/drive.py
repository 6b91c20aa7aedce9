"""Run the steps pickled in `job_path` in Slicer's plugin, and overwrite the file with the masks after each step."""

import pickle
import sys
from pathlib import Path

from desktop import Desktop

plugin_directory, url, job_path = sys.argv[1:]
desktop, masks_per_step = Desktop(plugin_directory), []
actions = {
    "open": lambda path, name: desktop.open_study(url, path, name),
    "open by hand": lambda path, name: desktop.open_study(url, path, name, upload=True),
    "state": lambda values: desktop.panel.info["models"]["automatic"]["config"].update(values),
    "segment": lambda: desktop.panel.onClickSegmentation(),
    "draw": desktop.set_segment_mask,
    "update": desktop.update_scribbles,
    "delete": lambda name: desktop.panel._segmentNode.GetSegmentation().RemoveSegment(name),
    "submit": lambda: desktop.panel.onSaveLabel(),
}
for action, *arguments in pickle.loads(Path(job_path).read_bytes()):
    actions[action](*arguments)
    assert not desktop.errors, desktop.errors
    masks_per_step.append([desktop.get_segment_mask(f"{side} kidney") for side in ("right", "left")])
Path(job_path).write_bytes(pickle.dumps(masks_per_step))
