"""Protobuf message classes from a short description, with no generated code to keep in step."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any
_Field = descriptor_pb2.FieldDescriptorProto
_FIELD = re.compile(r"(\w+)=(\d+)(?::(map |repeated )?(\w+))?")


def define(package: str, messages: Mapping[str, str]) -> SimpleNamespace:
    """Each message is a list of `name=number:type`, in which the type defaults to string.

    A type may follow `repeated` or `map`; the keys of maps are strings.
    """
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field, number, shape, kind in _FIELD.findall(fields):
            if shape == "map ":
                entry = message.nested_type.add(name=field.title().replace("_", "") + "Entry")
                entry.options.map_entry = True
                _add_field(entry, "key", 1, "string")
                _add_field(entry, "value", 2, kind)
                kind = entry.name
            _add_field(message, field, int(number), kind or "string", repeated=bool(shape))
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    types = described.message_types_by_name
    return SimpleNamespace(**{n: message_factory.GetMessageClass(types[n]) for n in messages})


def _add_field(message: Any, name: str, number: int, kind: str, repeated: bool = False) -> None:
    label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, kind
