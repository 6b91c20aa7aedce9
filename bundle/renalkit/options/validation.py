"""Validation of options with pydantic, with one error message format for every front end.

pydantic takes about 0.15 s to import, so it is imported only when an option has a value other than its default.
"""

import functools
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_args

from renalkit.tables.number_parsing import parse_number
from renalkit.utils.errors import InputError

GroupT = TypeVar("GroupT", bound="OptionGroup")


class OptionGroup:
    """Base class of the classes that `define_options` decorates. An invalid value raises InputError."""

    __dataclass_fields__: ClassVar[dict[str, Field]]
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    @classmethod
    def get_fields(cls) -> dict[str, Field]:
        return {option.name: option for option in fields(cls)}

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not (option := self.__dataclass_fields__[name]).default and not isinstance(value, OptionGroup):
                object.__setattr__(self, name, parse_option(option, value))


@dataclass_transform(frozen_default=True)
def define_options(group_class: type[GroupT]) -> type[GroupT]:
    return dataclass(frozen=True)(group_class)


def define_option(description: str, default: Any = None, **constraints: Any) -> Any:
    """Return the dataclass field of an option.

    Args:
        description: Help text, which also completes "It is ..." in an error message.
        default: Value of an option that is not given.
        **constraints: pydantic's limits `ge` and `le`, or `parse`, a function that converts a value before validation.
    """
    return field(default=default, metadata={"description": description, **constraints})


def parse_option(option: Field, value: Any) -> Any:
    """Validate `value` and convert it to the type of `option`.

    Unlike pydantic's defaults, this accepts decimal commas and surrounding spaces, and rejects a bool as a number.
    """
    from pydantic import ValidationError

    if "parse" in option.metadata:
        value = option.metadata["parse"](value)
    elif has_type(option, bool):
        value = str(value).strip()
    elif isinstance(value, bool) and (has_type(option, float) or has_type(option, int)):
        raise InputError(_format_error(option, value))
    elif isinstance(value, str) and has_type(option, float):
        value = parse_number(value.strip(), option.name)
    try:
        return getattr(_build_model(option)(**{option.name: value}), option.name)
    except ValidationError as error:
        cause = error.errors()[0].get("ctx", {}).get("error")
        raise cause if isinstance(cause, InputError) else InputError(_format_error(option, value)) from None


def has_type(option: Field, value_type: type) -> bool:
    """Return whether `value_type` occurs in the annotation of `option`."""

    def contains_type(annotation: Any) -> bool:
        return annotation is value_type or any(map(contains_type, get_args(annotation)))

    return contains_type(option.type)


def list_choices(option: Field) -> list[str]:
    """Return the values of a yes-or-no `option`, with any literals in its annotation. Other options have none."""
    literals = [value for member in get_args(option.type) for value in get_args(member)]
    return ["yes", "no", *literals] if has_type(option, bool) else []


@functools.cache
def _build_model(option: Field) -> Any:
    """Return a pydantic model whose only field is `option`."""
    import pydantic

    limits = {key: option.metadata[key] for key in ("ge", "le") if key in option.metadata}
    definition: dict[str, Any] = {option.name: (option.type, pydantic.Field(**limits))}
    return pydantic.create_model("Option", **definition)


def _format_error(option: Field, value: Any) -> str:
    constraints = _build_model(option).model_fields[option.name].metadata
    limits = [f"{getattr(item, key):g}" for key in ("ge", "le") for item in constraints if hasattr(item, key)]
    allowed = " or ".join(list_choices(option)) or "text"
    if limits:
        allowed = f"a {'whole ' * has_type(option, int)}number from {' to '.join(limits)}"
    description = f" It is {option.metadata['description']}." if option.metadata else ""
    return f"{option.name} is {value!r}; it must be {allowed}.{description}"
