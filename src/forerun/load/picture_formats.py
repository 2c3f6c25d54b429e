"""Tells a picture's format by its first bytes, since names and media types are often wrong."""

import re

from forerun.errors import ForerunError

# As Pillow's plugins are named. A phone's MPO file is a JPEG with more of them behind it.
_READ = {
    "Png": rb"\x89PNG\r\n\x1a\n",
    "Jpeg": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "Gif": rb"GIF8[79]a",
}
_REFUSED = {
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1.{4,24}avif)",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "MP4": rb"....ftyp",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM....\0\0",
    "ICO": rb"\0\0\x01\0",
    "PSD": rb"8BPS",
    "Netpbm": rb"P[1-7]\s",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS",
    "HTML": rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html)",
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?:<[?!].*)?<svg",
    "Git LFS pointer": rb"version https://git-lfs",
}
_HEAD = 1024


def format_of(data: bytes, name: str) -> str:
    """Png, Jpeg, WebP or Gif. Any other is refused, by its name if that is known."""
    head = data[:_HEAD]
    kind = next((x for x, start in (_READ | _REFUSED).items() if re.match(start, head, re.DOTALL)), None)
    if kind in _READ:
        return kind
    problem = f"is in the {kind} format" if kind else "is in no known format" if data else "is empty"
    raise ForerunError(f"{name} {problem}; give a PNG, JPEG, WebP or GIF")
