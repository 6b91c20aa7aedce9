"""Serialization of configs to JSON values in a model file. Deserialization executes no code from the file."""

import importlib
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, ClassVar

from renalkit.utils.errors import InputError

TARGET_KEY = "_target_"
# A model file may instantiate only this network and the classes of these modules, which have no side effects.
RENALKIT_NETWORK_CLASS = "renalkit.cascade.unet.UNet"
ALLOWED_MONAI_MODULES = re.compile(r"monai\.(networks\.nets|transforms\.(intensity|spatial|croppad))\.")


class SerializableConfig:
    """Base class of frozen dataclasses that a model file stores.

    A subclass that is stored declares its name in files, with the class argument `serialized_name`. A field is
    stored under its own name, unless its metadata gives a "serialized_name". Renaming a class or a field in Python
    therefore need not change the file format.
    """

    registry: ClassVar[dict[str, type["SerializableConfig"]]] = {}
    serialized_name: ClassVar[str | None] = None

    def __init_subclass__(cls, serialized_name: str | None = None) -> None:
        cls.serialized_name = serialized_name
        if serialized_name is not None:
            SerializableConfig.registry[serialized_name] = cls

    @classmethod
    def get_field_names(cls) -> dict[str, str]:
        """Return the Python name of each field, by its serialized name."""
        return {field.metadata.get("serialized_name", field.name): field.name for field in fields(cls)}  # type: ignore[arg-type]


def serialize_config(value: Any) -> Any:
    """Return `value` as JSON values, with every default filled in."""
    if isinstance(value, SerializableConfig):
        if value.serialized_name is None:
            name = type(value).__name__
            raise InputError(f"{name} cannot be stored in a model file. Declare it with a serialized_name.")
        settings = {key: serialize_config(getattr(value, name)) for key, name in value.get_field_names().items()}
        return {TARGET_KEY: value.serialized_name, **settings}
    if isinstance(value, dict):
        return {name: serialize_config(item) for name, item in value.items()}
    return [serialize_config(item) for item in value] if isinstance(value, list | tuple) else value


def deserialize_config(serialized: Any) -> Any:
    """Rebuild the objects from the output of `serialize_config`. Lists become tuples."""
    if isinstance(serialized, list):
        return tuple(map(deserialize_config, serialized))
    if not isinstance(serialized, dict):
        return serialized
    settings = {key: deserialize_config(item) for key, item in serialized.items() if key != TARGET_KEY}
    if (target := serialized.get(TARGET_KEY)) is None:
        return settings
    if (config_class := SerializableConfig.registry.get(target)) is None:
        raise InputError(f"The model uses the class {target!r}, which this release lacks. Upgrade renalkit.")
    field_names = config_class.get_field_names()
    return config_class(**{field_names.get(key, key): item for key, item in settings.items()})


def iter_nested_configs(value: Any) -> Iterator[SerializableConfig]:
    """Yield every SerializableConfig in `value`, recursively."""
    if isinstance(value, SerializableConfig):
        yield value
        value = tuple(vars(value).values())
    for child in value if isinstance(value, tuple) else ():
        yield from iter_nested_configs(child)


def replace_nested_config(value: Any, replacement: SerializableConfig) -> Any:
    """Return `value` with every nested config of the same class as `replacement` replaced by it."""
    if type(value) is type(replacement):
        return replacement
    if isinstance(value, SerializableConfig):
        return type(value)(**{name: replace_nested_config(child, replacement) for name, child in vars(value).items()})
    return tuple(replace_nested_config(child, replacement) for child in value) if isinstance(value, tuple) else value


def resolve_external_class(qualified_name: str) -> type | None:
    """Return the network or transform class `qualified_name`, or None if a model file may not instantiate it."""
    module_name, _, class_name = qualified_name.rpartition(".")
    if qualified_name != RENALKIT_NETWORK_CLASS and not ALLOWED_MONAI_MODULES.match(module_name):
        return None
    candidate = getattr(importlib.import_module(module_name), class_name, None)
    # Exclude classes that the module only imports, and the torchvision networks, which would download weights.
    is_defined_in_module = isinstance(candidate, type) and candidate.__module__ == module_name
    return candidate if is_defined_in_module and "torchvision" not in module_name else None
