"""Single-case entry points for Python and the command line.

Each function accepts paths or renalkit, nibabel, SimpleITK or MONAI images, and writes its files if `out` is set.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from renalkit.options.case import Options, expand_option_keywords
from renalkit.pipeline.case_derivation import load_mask_segmentation, update_dependents, update_priors
from renalkit.pipeline.guidance import load_guidance
from renalkit.pipeline.model_registry import ModelSource, open_model, resolve_model_name, select_default_model
from renalkit.pipeline.provenance import parse_report_argument
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.result import Result
from renalkit.pipeline.scan_loading import ScanType, load_scan, require_scan_type
from renalkit.pipeline.segmentation import Segmentation
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.concurrency import run_concurrently
from renalkit.utils.errors import InputError, translate_memory_error

Source = Any  # A path or an image. Any avoids importing third-party image classes only for annotations.


@expand_option_keywords
def segment(
    image: Source,
    out: PathLike | None = None,
    *,
    outline: Source | None = None,
    model: ModelSource | None = None,
    localiser: ModelSource | None = None,
    options: Options,
) -> Result:
    """Segment and measure the kidneys in a CT, an MRI or a DCE series.

    Args:
        image: Scan, as a path or an image.
        out: Output directory. If None, no files are written.
        outline: Label image with 1 around the right kidney and 2 around the left, each on one or a few slices.
        model: Model name, path, URI or instance. Defaults to the bundled model for the scan.
        localiser: Model that locates the kidneys for a forest.
        options: Case options, each passed as a separate keyword argument.
    """
    return _run_pipeline(image, lambda: segment_scan(image, "any", options, outline, model, localiser), out, options)


@expand_option_keywords
def segment_ct(
    image: Source,
    outline: Source | None = None,
    out: PathLike | None = None,
    *,
    model: ModelSource | None = None,
    localiser: ModelSource | None = None,
    options: Options,
) -> Result:
    """Segment and measure the kidneys like `segment`, but reject any scan that is not a CT.

    Args:
        image: CT in Hounsfield units, as a path or an image.
        outline: Label image with 1 around the right kidney and 2 around the left, each on one or a few slices.
        out: Output directory. If None, no files are written.
        model: Model name, path, URI or instance. Defaults to the bundled model for the scan.
        localiser: Model that locates the kidneys for a forest.
        options: Case options, each passed as a separate keyword argument.
    """
    return _run_pipeline(image, lambda: segment_scan(image, "ct", options, outline, model, localiser), out, options)


@expand_option_keywords
def segment_dce(
    image: Source, out: PathLike | None = None, *, model: ModelSource | None = None, options: Options
) -> Result:
    """Segment the kidneys in a DCE-MRI series and estimate each kidney's GFR. Reject any other scan type.

    Args:
        image: DCE-MRI series, as a path or an image.
        out: Output directory. If None, no files are written.
        model: Model name, path, URI or instance. Defaults to the bundled model for a series.
        options: Case options, each passed as a separate keyword argument.
    """
    return _run_pipeline(image, lambda: segment_scan(image, "dce", options, None, model), out, options)


@expand_option_keywords
def measure_mask(
    image: Source, mask: Source | Result, out: PathLike | None = None, *, volume_of: str | None = None, options: Options
) -> Result:
    """Compute the same measurements and report as `segment` for an edited or external mask.

    Args:
        image: Scan, as a path or an image.
        mask: Kidney mask, as a path, an image or a prior `Result`.
        out: Output directory. If None, no files are written.
        volume_of: Structure that the mask covers, "parenchyma" or "whole_kidney". Defaults to the value in the report
            next to an edited mask; otherwise to "parenchyma" for a series and "whole_kidney" for a single volume.
        options: Case options, each passed as a separate keyword argument.
    """
    return _run_pipeline(image, lambda: load_mask_segmentation(image, mask, options, volume_of), out, options)


def segment_scan(
    image: Source,
    scan_type: ScanType,
    options: Options,
    outline: Source | None = None,
    model: ModelSource | None = None,
    localiser: ModelSource | None = None,
) -> Segmentation:
    """Load and segment a scan, without measuring it.

    Args:
        image: Scan, as a path or an image.
        scan_type: Required scan type, or "any".
        options: Case options. Only `options.read` is used.
        outline: Label image of user-drawn outlines.
        model: Model name, path, URI or instance. Defaults to the bundled model for the scan.
        localiser: Model that locates the kidneys for a forest.
    """
    scan = load_scan(image, scan_type, options.read)
    loaded_model = open_model(resolve_model_name(model, select_default_model(scan.frames, localiser)), localiser)
    card = loaded_model.card
    if scan.frames > 1 and card.scan_kind != "dce":
        raise InputError(f"{card.file}: this model is for plain 3D scans, and {scan.name} is a series. Leave it out.")
    scan = scan if card.scan_kind == scan_type else require_scan_type(scan, card.scan_kind)
    if outline is not None and not loaded_model.takes_outlines:
        remedy = "Omit --outline, or edit the mask afterwards."
        raise InputError(f"{card.file}: this model does not accept outlines. {remedy}")
    guidance = None if outline is None else load_guidance(outline, scan, options.read)
    run_model = partial(loaded_model.segment, scan, guidance)
    return run_concurrently(run_model, _preload_renogram) if scan.frames > 1 else run_model()


def _preload_renogram() -> None:
    """Load the renogram code, which takes over 0.5 s, before the series is measured."""
    from renalkit.measure import renogram

    renogram.load_kernels()


def _run_pipeline(
    image: Source, segmenter: Callable[[], Segmentation], out: PathLike | None, options: Options
) -> Result:
    with translate_memory_error(image if isinstance(image, str | Path) else getattr(image, "name", "the scan")):
        update_priors(parse_report_argument(source)[0] for source in options.earlier if isinstance(source, str | Path))
        result = build_result(segmenter(), options)
        if out is not None:
            result = result.write(out)
            update_dependents(Path(out))
    return result
