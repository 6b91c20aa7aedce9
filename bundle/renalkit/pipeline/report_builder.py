"""Measurement of a segmentation and assembly of its report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.adapters import as_image
from renalkit.imaging.io.reader import read_image
from renalkit.imaging.midline import locate_trunk
from renalkit.imaging.substructures import Part
from renalkit.measure.contrast_signature import compute_contrast_signature
from renalkit.measure.cyst_instances import CystMap
from renalkit.measure.gfr_parameters import adapt_to_patient
from renalkit.measure.organ_volumes import measure_organs
from renalkit.measure.patient import fill_patient
from renalkit.measure.volumes import KidneySize, measure_kidney_sizes
from renalkit.model_io.serialization import ModelCard
from renalkit.options.case import Options
from renalkit.options.groups import ReadOptions
from renalkit.pipeline import polycystic_fields
from renalkit.pipeline.prior_reports import load_prior_scans, to_visit_scan
from renalkit.pipeline.provenance import describe_flag, parse_report_argument
from renalkit.pipeline.result import Result
from renalkit.pipeline.segmentation import Segmentation
from renalkit.pipeline.subject_growth import analyse_growth
from renalkit.pipeline.withholding import withhold_invalid_numbers
from renalkit.qc import scan_checks
from renalkit.qc.anatomy import check_slice_order
from renalkit.qc.flags import NEEDS_REVIEW_CODES, Flag
from renalkit.qc.plausibility import check_plausibility
from renalkit.report import schema
from renalkit.utils.errors import InputError
from renalkit.version import __version__

if TYPE_CHECKING:
    from renalkit.measure.renogram import Renogram

STANDARD_SURFACE_M2 = 1.73  # The body surface area to which GFR is normalised.
SIMULATION_NOTICE = "The model was trained on simulation only, and has not been validated on patients."


def build_result(segmentation: Segmentation, options: Options | None = None, *, complete: bool = True) -> Result:
    """Measure `segmentation`. If `complete` is false, the slow curves, separate cysts and growth are skipped."""
    options, scan = options or Options(), segmentation.scan
    sizes, trunk = measure_kidney_sizes(segmentation.mask, scan), locate_trunk(scan)
    patient, patient_sources = fill_patient(options.patient, scan.acquisition)
    if options.aorta is not None and scan.frames > 1:
        segmentation = replace(segmentation, aorta=_load_aorta_mask(options, scan))
    card, volume_of = segmentation.card, segmentation.volume_of
    modality = scan_checks.identify_modality(scan, segmentation.mask, sizes, trunk)
    flags = list(segmentation.flags)
    flags += check_plausibility(sizes, volume_of, trunk, scan, is_side_supplied=segmentation.outlined or card is None)
    flags += [scan_checks.PLACEHOLDER_GEOMETRY] if scan_checks.has_placeholder_geometry(scan, sizes, trunk) else []
    # An external mask does not depend on a model's interpretation of the intensities.
    flags += [scan_checks.UNKNOWN_MODALITY] if modality is None and sizes and (card or segmentation.corrected) else []
    flags += check_slice_order(scan, segmentation.mask) if sizes and scan.frames == 1 else []
    renogram = None
    if scan.frames > 1 and sizes and complete:
        from renalkit.measure.renogram import measure_function

        is_child = scan_checks.is_child_sized(sizes, trunk)
        gfr_parameters = adapt_to_patient(options.gfr_parameters, patient, is_child_sized=is_child)
        if is_child and patient.age_years is None and not options.gfr_parameters.haematocrit:
            flags.append(scan_checks.AGE_UNKNOWN)
        renogram = measure_function(scan, segmentation.mask, gfr_parameters, segmentation.aorta, segmentation.parts)
        flags += scan_checks.check_patient_motion(renogram.frame_selection, gfr_parameters.fit_s)
    renal_function = renogram.function if renogram else None
    cyst_map = segmentation.cysts if complete else None
    kidneys = {
        SIDE_NAMES[side]: _build_kidney_report(segmentation, side, sizes[side], renogram, cyst_map) for side in sizes
    }
    flags += [Flag.make_solid_mass(side, ml) for side in sizes if (ml := kidneys[SIDE_NAMES[side]].mass_volume_ml)]
    organ_volumes_ml, organ_notes = measure_organs(segmentation.organs, scan) if segmentation.organs else ({}, [])
    total_ml = sum(size.volume_ml for size in sizes.values()) or None
    fields = polycystic_fields.compute_total_fields(list(kidneys.values()), cyst_map) | organ_volumes_ml
    exophytic_ml, is_model_mask = fields.get("total_exophytic_cyst_volume_ml"), bool(card or segmentation.corrected)
    fields |= polycystic_fields.compute_mayo_fields(
        sizes, volume_of, patient, exophytic_ml, is_model_mask=is_model_mask
    )
    if patient.height_m and "liver_volume_ml" in fields:
        fields["height_adjusted_liver_volume_ml_m"] = fields["liver_volume_ml"] / patient.height_m
    gfr_ml_min, surface_m2 = renal_function.total_ml_min if renal_function else None, patient.body_surface_m2
    normalised_gfr = gfr_ml_min * STANDARD_SURFACE_M2 / surface_m2 if gfr_ml_min and surface_m2 else None
    aorta_source = {"aorta": "found automatically" if segmentation.aorta is None else "given"}
    report = schema.Report(
        right=kidneys.get("right"),
        left=kidneys.get("left"),
        total_volume_ml=_round_value(total_ml),
        volume_of=volume_of,  # type: ignore[arg-type]
        **_round_fields(fields),
        growth=None,
        total_gfr_ml_min=_round_value(gfr_ml_min),
        total_gfr_sd_ml_min=_round_value(renal_function.total_sd_ml_min if renal_function else None),
        total_gfr_ml_min_1_73m2=_round_value(normalised_gfr),
        assumptions=renal_function.get_assumptions() | aorta_source if renal_function else {},
        assumed=options.gfr_parameters.list_assumed_names() if renal_function else [],
        confidence=_round_value(min(segmentation.confidence.values(), default=None)),
        **build_flag_fields(flags),
        notes=[
            *scan.notes,
            *segmentation.notes,
            *organ_notes,
            *(renogram.frame_selection.build_notes() if renogram and renogram.frame_selection else ()),
        ],
        method=card.method if card else "given",
        model=_describe_model(card) if card else None,
        corrected_in_review=segmentation.corrected,
        review=segmentation.review,
        version=__version__,
        patient=patient,
        patient_sources=patient_sources,
        scan=schema.Scan(
            shape=list(scan.grid.shape),
            spacing_mm=scan.grid.spacing_mm.round(4).tolist(),
            modality=modality,
            frames=scan.frames,
            contrast_ml=scan.acquisition.contrast_ml,
            contrast_signature=compute_contrast_signature(scan, segmentation.mask)
            if complete and sizes and scan.frames == 1
            else None,
        ),
    )
    report = withhold_invalid_numbers(report, flags, is_accepted=segmentation.review_state == "accepted")
    withheld = {side: why for side, name in SIDE_NAMES.items() if (why := report.withheld.get(f"{name}.gfr_ml_min"))}
    flags += _build_no_gfr_flags((renal_function.reasons if renal_function else {}) | withheld)
    report = report.model_copy(update=build_flag_fields(flags))
    input_paths = [*scan.files, *segmentation.inputs]
    input_paths += [parse_report_argument(source)[0] for source in options.earlier if isinstance(source, str | Path)]
    input_paths += [Path(path) for path in (options.aorta, options.read.frame_times) if isinstance(path, str | Path)]
    result = Result(segmentation, report, renogram, options, tuple(input_paths), build_result)
    return _attach_growth(result, flags) if options.earlier and complete else result


def build_flag_fields(flags: list[Flag]) -> dict[str, Any]:
    details = [describe_flag(flag) for flag in flags]
    codes = list(dict.fromkeys(flag.code for flag in flags))
    return {"doubtful": any(code in NEEDS_REVIEW_CODES for code in codes), "flags": codes, "flag_details": details}


def _round_value(value: float | None) -> Any:
    return None if value is None else round(float(value), 3)


def _round_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _round_value(value) if isinstance(value, float) else value for name, value in fields.items()}


def _build_kidney_report(
    segmentation: Segmentation, side: int, size: KidneySize, renogram: "Renogram | None", cyst_map: CystMap | None
) -> schema.Kidney:
    renal_function, urography = (renogram.function, renogram.urography.get(side, {})) if renogram else (None, {})
    kidney_function = renal_function.kidneys.get(side) if renal_function else None
    fields: dict[str, Any] = {name: getattr(size, name) for name in ("length_mm", "width_mm", "depth_mm")}
    fields["ellipsoid_volume_ml"] = size.ellipsoid_volume_ml if segmentation.volume_of == "whole_kidney" else None
    if (cyst_ml := _compute_part_volume_ml(segmentation, side, Part.CYST)) is not None:
        fields |= {"cyst_volume_ml": cyst_ml, "non_cystic_volume_ml": size.volume_ml - cyst_ml}
        fields |= polycystic_fields.compute_kidney_cyst_fields(cyst_map.select_side(side)) if cyst_map else {}
    return schema.Kidney(
        volume_ml=_round_value(size.volume_ml),
        **_round_fields(fields),
        mass_volume_ml=_round_value(_compute_part_volume_ml(segmentation, side, Part.MASS)),
        centre_mm=size.centre_mm.round(1).tolist(),
        long_axis=size.long_axis.round(3).tolist(),
        truncated=size.truncated,
        confidence=_round_value(segmentation.confidence.get(side)),
        next_outline=segmentation.next_outlines.get(side),  # type: ignore[arg-type]
        gfr_ml_min=_round_value(kidney_function.gfr_ml_min if kidney_function else None),
        gfr_sd_ml_min=_round_value(kidney_function.sd_ml_min if kidney_function else None),
        patlak_gfr_ml_min=_round_value(kidney_function.patlak_ml_min if kidney_function else None),
        split_percent=_round_value(renal_function.splits_percent.get(side) if renal_function else None),
        **{name: _round_value(value) for name, value in urography.items() if not isinstance(value, str)},
        unknown_because={name: value for name, value in urography.items() if isinstance(value, str)},
    )


def _compute_part_volume_ml(segmentation: Segmentation, side: int, part: Part) -> float | None:
    is_labelled = side in segmentation.cyst_labelled_sides if part == Part.CYST else segmentation.has_lesion_labels
    if segmentation.parts is None or not (is_labelled or (part == Part.MASS and segmentation.card is None)):
        return None
    mask, box = segmentation.mask, find_bounding_box(segmentation.mask.voxels)
    part_mask = (segmentation.parts.voxels[box] == np.uint8(part)) & (mask.voxels[box] == side)
    # Without a model that labels masses, only one that a reader painted is known.
    return np.count_nonzero(part_mask) * mask.grid.voxel_volume_ml if is_labelled or part_mask.any() else None


def _describe_model(card: ModelCard) -> schema.ModelUsed:
    notice = SIMULATION_NOTICE if card.trained_on == "simulation" else None
    return schema.ModelUsed(file=card.file, digest=card.digest, trained_on=card.trained_on, notice=notice)


def _attach_growth(result: Result, flags: list[Flag]) -> Result:
    """Return `result` with a growth rate or a "no_growth" flag. Growth compares reports, so it is computed last."""
    report, options = result.findings, result.options
    if report.patient.date is None:
        raise InputError("Growth needs this scan's date. Give it with --date YYYY-MM-DD.")
    scans, notes = load_prior_scans(options.earlier)
    if report.review and report.review.state == "rejected":
        scans, notes = [], ["This scan's mask was rejected."]
    scan = to_visit_scan("this scan", report, report.patient.date, result.segmentation)
    if not (reason := scan.visit.describe_defect() if scans else " ".join(notes)):
        analysis = analyse_growth([*scans, scan], same_patient=options.same_patient)
        reason = analysis.no_growth_because
    fields: dict[str, Any] = {"notes": [*report.notes, *notes]} if scans else {}
    if reason:
        fields |= build_flag_fields([*flags, Flag("no_growth", f"There is no growth rate. {reason}")])
        return replace(result, findings=report.model_copy(update=fields))
    fields["growth"], picture = analysis.select_view(scan.name, "earlier")
    own_flag = analysis.flags.pop(scan.visit.date, None)
    fields["notes"] += [] if own_flag else [flag.message for flag in analysis.flags.values()]
    fields |= build_flag_fields([*flags, *filter(None, [own_flag])])
    return replace(result, findings=report.model_copy(update=fields), growth_picture=picture)


def _load_aorta_mask(options: Options, scan: Image) -> Image:
    source = as_image(options.aorta)
    if not isinstance(source, Image | str | Path):
        source = Image(source, scan.affine, name="the aortic mask")
    aorta = source if isinstance(source, Image) else read_image(source, ReadOptions(options.read.orientation))
    if aorta.frames > 1 or not (aorta.voxels > 0.5).any():
        raise InputError(f"{aorta.name}: it is empty or is not one 3D mask. Mark the lumen of the aorta in it.")
    lumen = align_to_grid(aorta.replace_voxels(aorta.voxels.reshape(aorta.grid.shape) > 0.5), scan)
    return Image(lumen.astype(np.uint8), scan.affine)


def _build_no_gfr_flags(reasons: dict[int, str]) -> list[Flag]:
    flags = []
    for reason in dict.fromkeys(reasons.values()):
        sides = [side for side, side_reason in reasons.items() if side_reason == reason]
        side_phrase = f" for the {SIDE_NAMES[sides[0]]} kidney" if len(sides) == 1 else ""
        flags.append(Flag("no_gfr", f"There is no GFR{side_phrase}. {reason}", sides[0] if side_phrase else None))
    return flags
