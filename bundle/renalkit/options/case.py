"""User-specified case options, exposed as flat keyword arguments."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from renalkit.options.groups import GfrParameters, Patient, ReadOptions
from renalkit.options.validation import GroupT, OptionGroup, define_option, define_options
from renalkit.utils.errors import InputError, require

FORMATS = ("seg.nrrd", "dicom-seg", "dicom-sr")
OPTION_GROUPS: dict[str, type[OptionGroup]] = {"read": ReadOptions, "patient": Patient, "gfr_parameters": GfrParameters}
ReturnT = TypeVar("ReturnT")


def _convert_to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _parse_formats(value: Any) -> tuple[str, ...]:
    names = tuple(name.strip() for item in _convert_to_tuple(value) for name in str(item).split(","))
    for name in names:
        require(name in FORMATS, "also", name, " or ".join(FORMATS))
    return names


@define_options
class Options(OptionGroup):
    read: ReadOptions = ReadOptions()
    patient: Patient = Patient()
    gfr_parameters: GfrParameters = GfrParameters()
    aorta: Any = define_option("a mask of the aortic lumen (default: detected)")
    # From Python, an item may also be a `Result`.
    earlier: Sequence[Any] = define_option(
        "the patient's earlier reports, for growth, as REPORT=DATE if a report has no date", (), parse=_convert_to_tuple
    )
    same_patient: bool = define_option("whether to report growth even if the scans' kidneys are dissimilar", False)
    also: Sequence[str] = define_option(f"an additional output format: {', '.join(FORMATS)}", (), parse=_parse_formats)

    def merge(self, **keywords: Any) -> "Options":
        """Return a copy with each keyword set in every option group that defines it. None values are ignored."""
        overrides = {name: value for name, value in keywords.items() if value is not None}
        for name in overrides.keys() - OPTION_FIELDS.keys():
            from difflib import get_close_matches

            matches = get_close_matches(name, OPTION_FIELDS, 1)
            hint = f"Did you mean {matches[0]}?" if matches else f"Use {', '.join(OPTION_FIELDS)}."
            raise InputError(f"There is no option {name}. {hint}")

        def apply_overrides(group: GroupT, **subgroups: Any) -> GroupT:
            return replace(group, **subgroups, **{name: overrides[name] for name in vars(group) if name in overrides})

        return apply_overrides(self, **{name: apply_overrides(getattr(self, name)) for name in OPTION_GROUPS})


_GROUP_TYPES: list[type[OptionGroup]] = [*OPTION_GROUPS.values(), Options]
# The field of every flat option, by name.
OPTION_FIELDS = {
    name: option
    for group_type in _GROUP_TYPES
    for name, option in group_type.get_fields().items()
    if name not in OPTION_GROUPS
}


def expand_option_keywords(function: Callable[..., ReturnT]) -> Callable[..., ReturnT]:
    """Replace the `options` parameter of `function` with one keyword per option, with its type and default."""
    signature = inspect.signature(function)
    explicit_parameters = {name: parameter for name, parameter in signature.parameters.items() if name != "options"}

    @functools.wraps(function)
    def call_with_options(*arguments: Any, **keywords: Any) -> ReturnT:
        option_values = {name: keywords.pop(name) for name in keywords.keys() - explicit_parameters.keys()}
        return function(*arguments, **keywords, options=Options().merge(**option_values))

    option_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.type)
        for name, option in OPTION_FIELDS.items()
    ]
    call_with_options.__signature__ = signature.replace(parameters=[*explicit_parameters.values(), *option_parameters])  # type: ignore[attr-defined]
    return call_with_options
