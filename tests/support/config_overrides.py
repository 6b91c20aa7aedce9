"""Config entries and settings that the training and inference tests share."""

SCALE_INTENSITY_CONFIG = {
    "_target_": "ScaleIntensityRanged",
    "keys": "image",
    "a_min": "@a_min",
    "a_max": 275,
    "b_min": 0,
    "b_max": 1,
    "clip": True,
}


def write_single_case_list(tmp_path, image_path):
    """Write a data list with only `image_path`, and return the bundle settings `data_list` and `output_dir`."""
    (tmp_path / "one.csv").write_text(f"case,image\none,{image_path}\n")
    return {"data_list": tmp_path / "one.csv", "output_dir": tmp_path / "bundle"}
