"""The format as `forerun.cache.disk` gives it. `version1.entry` was written by its first release."""

import hashlib
import io
import struct
from pathlib import Path

import numpy as np
import xxhash
from cache.disk.rig import PROMPT, entries, run

from forerun.cache.disk.entries import parse_entry, write_entry
from forerun.cache.disk.names import STATE, folders_of, name_of, packed_text, unpacked_text

FIXTURE = Path(__file__).with_name("version1.entry")
NAME = "3b579f605071bc8b876421cf6e1ae160/abc-81f337efa7889f02435e2cd820d6ec4a.state"
PARTS = [struct.pack("<3i", 64, 65, 66), struct.pack("<i", 0), b"", b"a state"]


def test_the_committed_entry_opens_and_is_written_alike():
    content = FIXTURE.read_bytes()
    parts = parse_entry(np.frombuffer(content, np.uint8), NAME)
    assert [part.tobytes() for part in parts] == PARTS
    write_entry(file := io.BytesIO(), NAME, parts)
    assert file.getvalue() == content


def test_the_committed_entry_with_a_picture_opens_and_is_written_alike():
    digest = b"\xff" * 4 + bytes(range(12))  # which begins as the mark of a row does
    keys = [7, *[~int.from_bytes(digest, "little")] * 2, 8]
    stored = struct.pack("<2i16si16si", 7, -1, digest, -1, digest, 8)
    name = f"{'0' * 32}/haai-{hashlib.blake2b(b'0' * 32 + stored, digest_size=16).hexdigest()}.page0"
    parts = parse_entry(np.fromfile(FIXTURE.with_name("version1-picture.entry"), np.uint8), name)
    assert parts[0].tobytes() == packed_text(keys).tobytes() == stored
    assert (unpacked_text(parts[0]), name_of("0" * 32, keys, 0)) == (keys, name)


def test_names_stay_as_they_were():
    assert name_of(folders_of("0" * 32, list(range(67)))[1], [64, 65, 66], STATE) == NAME


def test_the_manual_is_enough_to_read_a_text_back(tiny_folder, disk):
    answer, found = run(tiny_folder).token_ids, []
    folder = entries(disk)[0].parent
    while folder.exists():
        (path,) = folder.iterdir()
        content = path.read_bytes()
        checksum = xxhash.xxh3_128(f"{folder.name}/{path.name}".encode() + content[24:]).digest()
        assert struct.unpack_from("<4sI16sQ", content) == (b"FRDC", 1, checksum, 3)
        sizes = struct.unpack_from("<3Q", content, 32)
        assert len(content) == 56 + sum(sizes)
        packed = content[56 : 56 + sizes[0]]
        tokens = struct.unpack(f"<{sizes[0] // 4}i", packed)
        digest = hashlib.blake2b(folder.name.encode() + packed, digest_size=16).hexdigest()
        letters = "".join("abcdefghijklmnopqrstuvwxyz234567"[token % 32] for token in tokens)
        assert path.name == f"{letters}-{digest}.page0"
        found += tokens
        folder = disk / digest
    assert found == PROMPT + answer[:-1]
