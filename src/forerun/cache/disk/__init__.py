"""The cache's tier on disk, so that prefixes outlive the process.

It keeps a text's pages down to a last one that is not full, the windows and recurrent states that memory
keeps, the keys and values of a head and of a draft model that read the whole text, and at most every 30
seconds what the `suffix` and `recycle` drafters have learnt. The engine's thread only copies memory; other
threads compute checksums, write and read. If the disk is slower than the model, pages wait in the cache
itself, and one that is evicted meanwhile is not stored. A text is evicted from its end, so that the rest is
still of use. Of two processes with different limits, each cuts the folder down to its own.

This is version 1 of the format. The version is part of every key, so several can share the folder.

    disk-cache/
      lock         writers take turns by it; readers take no lock
      usage        20 digits: no fewer bytes than the entries take
      incoming     the entry that is being written, before it is renamed
      FOLDER/LETTERS-DIGEST.KIND
      KEY/suffix.drafter, KEY/recycle.drafter

A text is cut into pages of 64 tokens, and an entry covers the first 1 to 64 tokens of one page.

- FOLDER is the model's key for a text's first page, and otherwise the DIGEST of the whole page before.
- DIGEST is BLAKE2b with 16 bytes, in hexadecimal, of the text of FOLDER followed by the entry's tokens as
  32-bit integers.
- LETTERS has for each token the character at its id modulo 32 in a-z, 2-7.
- KIND is `page0` for the layers that keep every position, `page1` and on for each size of sliding window, and
  `state` for the recurrent state after these tokens.

A picture has one token for each of its rows, written as -1 and then the 16 bytes of the picture's digest. Its
letter is that of 255 less the digest's first byte. A file counts against the limit as its size in blocks of
4,096 bytes, and one block more for its folder.

All numbers are little-endian. An entry is:

    4 bytes        FRDC
    4              the version
    16             XXH3-128, in canonical order, of its name (FOLDER/file) and all bytes after this field
    8              the count of parts
    8 for each     a part's size
    the rest       the parts

The parts of a page or a state are its tokens; a 32-bit count of the parts that a drafting head adds; those;
and the backend's own. For a page, the backend gives one part for each cache group, in its `tiled` layout,
with zeros past the last token. These have a meaning only to the build that wrote them, which the key ensures.

`suffix.drafter` has one part of tokens for each text. `recycle.drafter` has three: pairs of tokens, the
likeliest ids after each pair, and their logits as 32-bit floats.
"""
