"""The XSpace protobuf messages. xprof ships no Python classes for them, and TensorFlow's are too heavy."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name number type", with * for repeated. A map is a repeated entry on the wire.
_SCHEMA = {
    "XSpace": "planes 1 *XPlane, errors 2 *string, warnings 3 *string, hostnames 4 *string",
    "XPlane": "id 1 int64, name 2 string, lines 3 *XLine, event_metadata 4 *EventEntry, "
    "stat_metadata 5 *StatEntry, stats 6 *XStat",
    "XLine": "id 1 int64, name 2 string, timestamp_ns 3 int64, events 4 *XEvent, display_name 11 string",
    "XEvent": "metadata_id 1 int64, offset_ps 2 int64, duration_ps 3 int64, stats 4 *XStat",
    "XStat": "metadata_id 1 int64, double_value 2 double, uint64_value 3 uint64, int64_value 4 int64, "
    "str_value 5 string, ref_value 7 uint64",
    "EventEntry": "key 1 int64, value 2 XEventMetadata",
    "XEventMetadata": "id 1 int64, name 2 string, display_name 4 string, stats 5 *XStat",
    "StatEntry": "key 1 int64, value 2 XStatMetadata",
    "XStatMetadata": "id 1 int64, name 2 string",
}


@cache
def xspace_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="xplane.proto", package="xplane", syntax="proto2")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.lstrip("*")) in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".xplane.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xplane.XSpace"))
