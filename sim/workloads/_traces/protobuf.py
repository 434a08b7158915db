"""The fields of Chakra's messages that we read, numbered as in its et_def.proto."""

import io
from collections.abc import Iterator
from functools import cache
from typing import Any

_VALUES = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64"
_FIELDS = {
    "Attribute": {
        1: "string name",
        **{
            3 + 2 * place: f"{kind} {kind}_value"
            for place, kind in enumerate([*_VALUES.split(), "bool", "string"])
        },
        28: "Flags flags",
    },
    "Flags": {1: "repeated bool values"},
    "Operands": {1: "string values", 3: "string types"},
    "Metadata": {},
    "Node": {
        1: "uint64 id",
        2: "string name",
        3: "int32 type",
        4: "repeated uint64 ctrl_deps",
        5: "repeated uint64 data_deps",
        7: "uint64 duration_micros",
        8: "Operands inputs",
        10: "repeated Attribute attributes",
    },
}


def read_nodes(raw: bytes) -> Iterator[Any]:
    """Each message follows its length, and the first is no node. Raises ValueError for damage."""
    from google.protobuf import message, proto

    stream, classes = io.BytesIO(raw), _classes()
    try:
        if proto.parse_length_prefixed(classes["Metadata"], stream) is None:
            raise ValueError("it is empty")
        while (node := proto.parse_length_prefixed(classes["Node"], stream)) is not None:
            yield node
    except (message.DecodeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def attributes_of(node: Any) -> dict[str, Any]:
    """Those that hold a number, a text or a list of flags."""
    return {
        attribute.name: value.values if field.name == "flags" else value
        for attribute in node.attributes
        for field, value in attribute.ListFields()
        if field.name != "name"
    }


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="chakra.proto")
    codes = descriptor_pb2.FieldDescriptorProto
    for name, fields in _FIELDS.items():
        declared = file.message_type.add(name=name)
        for number, text in fields.items():
            *repeated, kind, field_name = text.split()
            field = declared.field.add(name=field_name, number=number)
            field.label = codes.LABEL_REPEATED if repeated else codes.LABEL_OPTIONAL
            if kind in _FIELDS:
                field.type, field.type_name = codes.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(codes, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], pool=descriptor_pool.DescriptorPool())
