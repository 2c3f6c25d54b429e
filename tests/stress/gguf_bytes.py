"""A GGUF writer that checks nothing."""

import struct

from forerun.load.gguf_file import _read_part


def taken_apart(path):
    """The file's keys, its table as {name: [shape, type, offset]}, and its tensors' bytes."""
    metadata, entries = _read_part(path)
    start = min(entry.offset for entry in entries)
    table = {entry.name: [list(entry.shape), entry.type, entry.offset - start] for entry in entries}
    return dict(metadata.values), table, path.read_bytes()[start:]


def header(values, table):
    """What GGUF cannot spell is left out, or cut to fit."""
    keys = [_string(key) + struct.pack("<I", _kind(x)) + _value(x, _kind(x)) for key, x in values.items()]
    tensors = []
    for name, entry in table.items():
        match entry:
            case [list(shape), int(kind), int(offset)] if all(isinstance(size, int) for size in shape):
                sizes = [size % 2**64 for size in reversed(shape)]
                fields = struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind % 2**32, offset % 2**64)
                tensors.append(_string(name) + fields)
    data = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys)), *keys, *tensors])
    return data + bytes(-len(data) % 32)


def _string(text):
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _kind(value):
    if type(value) is int:
        return 11 if value < 2**63 else 10
    return {bool: 7, float: 12, str: 8}.get(type(value), 9)


def _value(value, kind):
    if kind == 8:
        return _string(value)
    if kind in (10, 11):
        return struct.pack("<Q", value % 2**64)
    if kind != 9:
        return struct.pack("<?" if kind == 7 else "<d", value)
    items = value if isinstance(value, list) else []
    own = _kind(items[0]) if items else 11
    fields = [_value(item, own) for item in items if _kind(item) == own]
    return struct.pack("<IQ", own, len(fields)) + b"".join(fields)
