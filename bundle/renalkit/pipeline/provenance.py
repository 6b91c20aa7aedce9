"""Conversion between a result's sources and their records in a history, and the checks that a scan is unchanged."""

import hashlib
import json
import os
import random
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import list_associated_files
from renalkit.model_io.serialization import ModelCard
from renalkit.options.case import OPTION_FIELDS, Options
from renalkit.options.groups import ReadOptions
from renalkit.pipeline.history import Inputs, ModelRecord, Origin, PriorReference, ScanIdentity
from renalkit.pipeline.result_files import REPORT_NAME
from renalkit.pipeline.scan_loading import compute_scan_fingerprint, load_scan
from renalkit.pipeline.segmentation import Segmentation
from renalkit.qc.flags import Flag
from renalkit.report.schema import FlagDetail
from renalkit.utils.atomic_io import get_relative_path, list_files
from renalkit.utils.errors import InputError
from renalkit.version import __version__

RERUN_ADVICE = "Run `renalkit cohort` or `renalkit measure` on it again, with the same --out."
SIDE_BY_NAME = {name: side for side, name in SIDE_NAMES.items()}
# Options that are not recorded verbatim. The aortic mask is stored with the mask, a result's mask needs no
# `kidney_values`, and `frame_times` and `earlier` are recorded in resolved form.
EXCLUDED_OPTION_NAMES = ("aorta", "kidney_values", "frame_times", "earlier")
SCAN_SELECTORS = ("orientation", "series", "frame")  # The options that decide which scan a path yields.
SIGNATURE_SAMPLE_COUNT = 32  # Heuristic.
SIGNATURE_SAMPLE_BYTES = 1024  # Heuristic.
MAX_CACHED_IDENTITIES = 100_000  # The row limit of a data list.


def parse_report_argument(argument: str | Path) -> tuple[Path, str | None]:
    """Parse `PATH` or `PATH=DATE` into (report path, date or None). `PATH` may be a case directory."""
    path_text, date = str(argument), ""
    if "=" in path_text and not Path(argument).exists():
        path_text, _, date = path_text.rpartition("=")
    return Path(path_text) / REPORT_NAME if Path(path_text).is_dir() else Path(path_text), date or None


def build_inputs(scan: Image, options: Options, directory: Path, **fields: Any) -> Inputs:
    """Return the record of `scan` and `options` for the case directory `directory`, with the other `fields`."""
    recorded = {
        name: value
        for group in (options.read, options.gfr_parameters, options.patient, options)
        for name, value in vars(group).items()
        if name in OPTION_FIELDS and name not in EXCLUDED_OPTION_NAMES and value != OPTION_FIELDS[name].default
    }
    if options.read.frame_times is not None and scan.frame_times_s is not None:
        recorded["frame_times"] = scan.frame_times_s.tolist()
    reports = [parse_report_argument(source) for source in options.earlier if isinstance(source, str | Path)]
    priors = [PriorReference(paths=get_candidate_paths(path, directory), date=date) for path, date in reports]
    if scan.files and Path(scan.name).exists():
        fields |= describe_scan_files(Path(scan.name), directory)
    return Inputs(scan=identify_scan(scan), options=json.loads(json.dumps(recorded)), priors=priors, **fields)


def describe_scan_files(path: Path, directory: Path) -> dict[str, Any]:
    """Return the fields of `Inputs` that locate the scan at `path` from the case directory `directory`."""
    return {"scan_paths": get_candidate_paths(path, directory), "scan_signature": compute_scan_signature(path)}


def build_origin(segmentation: Segmentation, *, is_edited_in_place: bool = False, **fields: Any) -> Origin:
    card, path = segmentation.card, segmentation.inputs[0] if segmentation.inputs else None
    model = None
    if card:
        model_path = str(card.path) if card.path else None
        model = ModelRecord(method=card.method, trained_on=card.trained_on, path=model_path, digest=card.digest)
    return Origin(
        source="model" if card else "edited" if is_edited_in_place or segmentation.corrected else "supplied",
        volume_of=segmentation.volume_of,
        version=__version__,
        model=model,
        file=Path(*path.parts[-1 if is_edited_in_place else -2 :]).as_posix() if path and not card else None,
        confidence=segmentation.confidence,
        flags=[describe_flag(flag) for flag in segmentation.flags],
        notes=segmentation.notes,
        outlined=segmentation.outlined,
        next_outlines=segmentation.next_outlines,
        corrected=segmentation.corrected,
        has_lesion_labels=segmentation.has_lesion_labels,
        **fields,
    )


def restore_origin_fields(origin: Origin) -> dict[str, Any]:
    """Return the fields of `Segmentation` that `build_origin` recorded."""
    names = "confidence", "notes", "outlined", "next_outlines", "corrected", "has_lesion_labels"
    fields = {name: getattr(origin, name) for name in names}
    if model := origin.model:
        path = Path(model.path) if model.path else None
        fields["card"] = ModelCard(
            model.method, "volume", origin.volume_of, model.trained_on, path=path, digest=model.digest
        )
    return fields | {"flags": tuple(map(restore_flag, origin.flags))}


def restore_flag(detail: FlagDetail) -> Flag:
    return Flag(detail.code, detail.message, SIDE_BY_NAME.get(detail.side or ""))


def describe_flag(flag: Flag) -> FlagDetail:
    return FlagDetail(code=flag.code, side=SIDE_NAMES.get(flag.side or 0), message=flag.message)


def get_candidate_paths(path: Path, directory: Path) -> list[str]:
    """Return `path` relative to the case directory `directory`, then as an absolute path.

    The relative path stays valid if both move together; the absolute path, if only `directory` moves.
    """
    return [get_relative_path(path.absolute(), directory.resolve()), str(path.absolute())]


def resolve_candidate_paths(paths: Sequence[str], directory: Path) -> Path | None:
    """Return the first of the `paths` from `get_candidate_paths` that exists, or None."""
    resolved_paths = (Path(os.path.normpath(directory.resolve() / path)) for path in paths)
    return next((path for path in resolved_paths if path.exists()), None)


def resolve_scan_path(inputs: Inputs, directory: Path) -> Path:
    if not inputs.scan_paths:
        raise InputError(f"{directory}: it does not record where its scan is. {RERUN_ADVICE}")
    if path := resolve_candidate_paths(inputs.scan_paths, directory):
        return path
    raise InputError(f"{inputs.scan_paths[-1]}: the scan is no longer there. {RERUN_ADVICE}")


def load_recorded_scan(inputs: Inputs, directory: Path) -> Image:
    """Load the scan of the case directory `directory`. Raise InputError if it is missing or has been replaced."""
    scan = load_scan(path := resolve_scan_path(inputs, directory), "any", Options().merge(**inputs.options).read)
    require_same_scan(inputs, identify_scan(scan), path)
    return scan


def identify_scan(scan: Image) -> ScanIdentity:
    bounds_mm = tuple(scan.grid.get_bounds_mm().ravel().round(3).tolist())
    return ScanIdentity(fingerprint=compute_scan_fingerprint(scan), bounds_mm=bounds_mm)


def compute_scan_signature(path: Path) -> str:
    """Return a digest of samples of the scan's files, which detects a replaced scan without decoding it.

    Unlike a modification time, it is preserved by a copy. Of a directory, only the middle file is sampled.
    """
    digest = hashlib.sha256()
    for files in filter(None, map(list_files, list_associated_files(path))):
        with files[len(files) // 2].open("rb") as stream:
            size, generator = stream.seek(0, os.SEEK_END), random.Random(0)
            digest.update(repr((len(files), size)).encode())
            # The start of a file has its geometry, and the end of a compressed one has its checksum.
            for fraction in (0, 1, *(generator.random() for _ in range(SIGNATURE_SAMPLE_COUNT))):
                stream.seek(int(fraction * max(size - SIGNATURE_SAMPLE_BYTES, 0)))
                digest.update(stream.read(SIGNATURE_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def require_unchanged_scan(inputs: Inputs, directory: Path) -> None:
    """Raise InputError if the recorded path now holds another scan. A missing or unreadable scan passes."""
    identity = inputs.scan
    with suppress(InputError, OSError):
        path = resolve_scan_path(inputs, directory)
        if inputs.scan_signature and (signature := compute_scan_signature(path)) != inputs.scan_signature:
            selection = (inputs.options.get(name) for name in SCAN_SELECTORS)
            identity = _read_scan_identity(path, signature, *selection)
    if identity is not inputs.scan:
        require_same_scan(inputs, identity, path)


def require_same_scan(inputs: Inputs, identity: ScanIdentity, path: Path) -> None:
    if not inputs.scan.matches(identity):
        raise InputError(f"{path}: the scan has changed since this result was computed. Segment it again.")


@lru_cache(MAX_CACHED_IDENTITIES)
def _read_scan_identity(path: Path, signature: str, orientation: Any, series: Any, frame: Any) -> ScanIdentity:
    """Load and identify the scan at `path`. `signature` is part of the cache key."""
    return identify_scan(load_scan(path, "any", ReadOptions(orientation, series, frame=frame)))
