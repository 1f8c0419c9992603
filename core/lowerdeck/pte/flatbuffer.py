"""Reads and writes flatbuffers, as the schema files in ExecuTorch's wheel describe them.

The wheel's own Python classes for these formats cannot be imported without its whole compiler.
"""

import dataclasses
import enum
import importlib.resources
import re
import struct
from typing import Any, NamedTuple

# The `struct` code of each scalar type.
_CODES = {
    **{"bool": "?", "byte": "b", "ubyte": "B", "uint8": "B", "short": "h", "ushort": "H"},
    **{"int": "i", "int32": "i", "uint": "I", "uint32": "I", "long": "q", "int64": "q"},
    **{"uint64": "Q", "float": "f", "double": "d"},
}
_DECLARATION = re.compile(r"(table|union|enum)\s+(\w+)\s*(?::\s*(\w+))?\s*\{(.*?)\}", re.S)
_FIELD = re.compile(r"(\w+)\s*:\s*(\[?)(?:\w+\.)?(\w+)\]?([^;]*);")
ALIGNMENT = 16


class _Field(NamedTuple):
    name: str
    type: str  # of its items, if it is a vector
    is_vector: bool
    slot: int  # in the table's vtable; a union's tag has the one before


class Schema:
    """Has a dataclass for each table of the given files, and an `IntEnum` for each enum.

    A union's field holds an instance of one of its members. Every default is zero or None.
    """

    def __init__(self, *paths: str) -> None:
        wheel = importlib.resources.files("executorch")
        text = re.sub(r"//.*", "", "".join((wheel / path).read_text("utf-8") for path in paths))
        declared = _DECLARATION.findall(text)
        self.identifier = re.findall(r'file_identifier "(\w+)"', text)[0].encode()
        self.root = re.findall(r"root_type (\w+)", text)[0]
        self.codes, self.unions = dict(_CODES), dict[str, list[str]]()
        self.fields: dict[type, list[_Field]] = {}
        tables = {name: body for kind, name, _, body in declared if kind == "table"}
        for kind, name, base, body in declared:
            if kind == "enum":
                members = {key: int(n) for key, n in re.findall(r"(\w+)\s*=\s*(\d+)", body)}
                self.codes[name] = _CODES[base]
                setattr(self, name, enum.IntEnum(name, members))
            elif kind == "union":
                aliases = re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body)
                self.unions[name] = [alias for alias, _ in aliases]
                tables |= {alias: tables[table] for alias, table in aliases if table}
        for name, body in tables.items():
            self._define(name, body)

    def _define(self, table: str, body: str) -> None:
        fields, slot = [], -1
        for name, bracket, kind, attributes in _FIELD.findall(body):
            slot += 2 if kind in self.unions else 1
            if "deprecated" not in attributes:
                fields.append(_Field(name, kind, bool(bracket), slot))
        members = [(f.name, Any, 0 if self.is_scalar(f) else None) for f in fields]
        setattr(self, table, dataclasses.make_dataclass(table, members))
        self.fields[getattr(self, table)] = fields

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the schema has no {name}")

    def is_scalar(self, field: _Field) -> bool:
        return field.type in self.codes and not field.is_vector

    def read(self, data: bytes) -> Any:
        """The root table. Raises `ValueError` if the data is corrupt."""
        try:
            return _Reader(self, data).item(self.root, 0)
        except (struct.error, IndexError) as error:
            raise ValueError("corrupt flatbuffer") from error

    def write(self, root: Any, header_size: int = 0) -> bytearray:
        """The buffer, with room for a header after its identifier."""
        return _Writer(self).finish(root, header_size)


class _Reader:
    def __init__(self, schema: Schema, data: bytes) -> None:
        self._schema, self._data = schema, data

    def _number(self, code: str, at: int) -> Any:
        return struct.unpack_from("<" + code, self._data, at)[0]

    def item(self, kind: str, at: int) -> Any:
        if kind in self._schema.codes:
            return self._number(self._schema.codes[kind], at)
        if kind == "string":
            return self._vector("ubyte", at).decode()
        return self._table(getattr(self._schema, kind), at + self._number("I", at))

    def _vector(self, kind: str, at: int) -> Any:
        start = at + self._number("I", at) + 4
        count, code = self._number("I", start - 4), self._schema.codes.get(kind)
        if code == "B":
            return struct.unpack_from(f"{count}s", self._data, start)[0]
        if code:
            return list(struct.unpack_from(f"<{count}{code}", self._data, start))
        return [self.item(kind, start + 4 * index) for index in range(count)]

    def _table(self, table: type, at: int) -> Any:
        vtable, found = at - self._number("i", at), {}
        offsets = struct.unpack_from(f"<{self._number('H', vtable) // 2}H", self._data, vtable)[2:]
        for name, kind, is_vector, slot in self._schema.fields[table]:
            if slot < len(offsets) and offsets[slot]:
                if members := self._schema.unions.get(kind):
                    kind = members[self._number("B", at + offsets[slot - 1]) - 1]
                found[name] = (self._vector if is_vector else self.item)(kind, at + offsets[slot])
        return table(**found)


class _Writer:
    """Writes from the end, so a position counts bytes from there. Equal objects are stored once."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._chunks, self._size = schema, list[bytes](), 0
        self._positions: dict[Any, int] = {}

    def finish(self, root: Any, header_size: int) -> bytearray:
        position = self._table(root)
        size = aligned(self._size + header_size + 8, ALIGNMENT)
        start = struct.pack("<I4s", size - position, self._schema.identifier)
        return bytearray().join([start.ljust(size - self._size, b"\0"), *reversed(self._chunks)])

    def _place(self, *pieces: bytes | int) -> int:
        """Adds bytes, and offsets to the objects at the positions among them.

        The first piece is a length, or the offset of a vtable. What follows it is aligned.
        """
        if (position := self._positions.get(pieces)) is None:
            widths = [4 if isinstance(piece, int) else len(piece) for piece in pieces]
            alignment = 8 if len(pieces) > 1 and widths[1] % 8 == 0 else 4
            position = cursor = aligned(self._size + sum(widths) - 4, alignment) + 4
            data = bytearray()
            for piece, width in zip(pieces, widths, strict=True):
                if isinstance(piece, int):
                    piece = struct.pack("<i", cursor - piece if data else piece - cursor)
                data += piece
                cursor -= width
            self._chunks.append(bytes(data.ljust(position - self._size, b"\0")))
            self._positions[pieces] = self._size = position
        return position

    def _object(self, kind: str, is_vector: bool, value: Any) -> int:
        if not is_vector and kind != "string":
            return self._table(value)
        if not is_vector:
            return self._place(struct.pack("<I", len(text := value.encode())), text + b"\0")
        count = struct.pack("<I", len(value))
        if code := self._schema.codes.get(kind):
            return self._place(count, struct.pack(f"<{len(value)}{code}", *value))
        return self._place(count, *(self._object(kind, False, item) for item in value))

    def _table(self, table: Any) -> int:
        schema, slots = self._schema, dict[int, bytes | int]()
        for field in schema.fields[type(table)]:
            if (value := getattr(table, field.name)) is None:
                continue
            if not schema.is_scalar(field):
                slots[field.slot] = self._object(field.type, field.is_vector, value)
            elif any(packed := struct.pack("<" + schema.codes[field.type], value)):
                slots[field.slot] = packed
            if members := schema.unions.get(field.type):
                slots[field.slot - 1] = bytes([members.index(type(value).__name__) + 1])
        # With the widest fields first, each is aligned.
        widths = {slot: 4 if isinstance(x, int) else len(x) for slot, x in slots.items()}
        order = sorted(slots, key=widths.__getitem__, reverse=True)
        offsets, size = [0] * (max(slots, default=-1) + 1), 4
        for slot in order:
            offsets[slot], size = size, size + widths[slot]
        head = struct.pack("<HH", 4 + 2 * len(offsets), size)
        vtable = self._place(head, struct.pack(f"<{len(offsets)}H", *offsets))
        return self._place(vtable, *map(slots.__getitem__, order))


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment
