"""Read text and JSON files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError, translate_read_errors

MAX_TEXT_BYTES = 64 * 2**20
MAX_JSON_VALUE_COUNT = 3_000_000  # 100,000 cases with 30 fields each. Parsing uses up to 100 bytes per value.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: PathLike) -> str:
    """Decode a file as UTF-16 if it has that byte order mark, as UTF-8 if that is valid, and otherwise as cp1252."""
    with translate_read_errors(path, "text"):
        content = check_text_file(path).read_bytes()
        # With an empty sample there is no statistical scoring, which can rank cp1252 above valid UTF-8.
        match = from_bytes(content, steps=1, chunk_size=0, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        remedy = "From a spreadsheet, save it as 'CSV UTF-8', or a table as .xlsx."
        raise InputError(f"{path}: this is not a text file. {remedy}")
    return text.lstrip("\ufeff")


def read_json(path: PathLike, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    text = read_text(path)
    if text.count(",") > MAX_JSON_VALUE_COUNT:
        raise InputError(f"{path}: it has over {MAX_JSON_VALUE_COUNT:,} values, the limit for JSON. Split it.")
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct that line.") from error


def check_text_file(path: PathLike) -> Path:
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    if Path(path).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path}: larger than {MAX_TEXT_BYTES // 2**20} MB, the limit for text. Check the path.")
    return Path(path)
