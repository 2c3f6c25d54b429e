"""Pictures as people have them. The expected pixels are arrays that the tests build."""

import base64
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from forerun import ForerunError
from forerun.load.picture import MOST_BYTES, Picture
from forerun.load.picture_sources import PictureSources

RNG = np.random.default_rng(0)
COLOURS = np.array([[255, 0, 0], [0, 200, 0], [0, 0, 255], [90, 90, 90], [250, 250, 0], [0, 0, 0]], np.uint8)
INDEX = np.arange(6, dtype=np.uint8).reshape(2, 3).repeat(16, 0).repeat(16, 1)  # blocks, which JPEG keeps
BLOCKS = COLOURS[INDEX]
NOISE = RNG.integers(0, 256, (40, 50, 3), np.uint8)


def saved(image, kind="PNG", **settings):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **settings)
    return file.getvalue()


def pixels(source):
    picture = Picture(source)
    image = picture.image
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return np.asarray(image)


def near(source, wanted):
    return np.abs(pixels(source).astype(int) - wanted).max() <= 4


def png(width, height, depth, colour, rows, *chunks):
    """Written without Pillow, which cannot write every kind."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [(b"IHDR", header), *chunks, (b"IDAT", data), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(x)) + name + x + struct.pack(">I", zlib.crc32(name + x)) for name, x in chunks
    )


@pytest.fixture
def undecoded(monkeypatch):
    def load(self):
        pytest.fail("it was decoded")

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)


def test_each_format_gives_the_same_pixels_and_digest():
    files = [
        saved(BLOCKS),
        saved(BLOCKS, "WEBP", lossless=True),
        saved(BLOCKS, "GIF"),
        Image.fromarray(BLOCKS),
    ]
    assert all(np.array_equal(pixels(file), BLOCKS) for file in files)
    assert len({Picture(file).digest for file in files}) == 1
    for settings in ({}, {"progressive": True}):
        assert near(saved(BLOCKS, "JPEG", quality=100, subsampling=0, **settings) + b"a trailer", BLOCKS)


def test_one_pixel_or_another_shape_changes_the_digest():
    changed = NOISE.copy()
    changed[-1, -1, 2] ^= 1
    assert len({Picture(saved(x)).digest for x in (NOISE, changed, NOISE.reshape(50, 40, 3))}) == 3


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame(kind):
    more = {"save_all": True, "append_images": [Image.fromarray(255 - BLOCKS)], "lossless": True}
    assert np.array_equal(pixels(saved(BLOCKS, kind, **more)), BLOCKS)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP"])
def test_a_phones_rotation_is_undone(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    second = {"save_all": True, "append_images": [Image.fromarray(NOISE)]} if kind == "MPO" else {}
    file = saved(BLOCKS, kind, exif=exif, quality=100, subsampling=0, lossless=True, **second)
    wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert np.array_equal(pixels(file), wanted)
    assert np.array_equal(pixels(Image.open(io.BytesIO(file))), wanted)
    assert orientation != 6 or near(file, np.rot90(BLOCKS, -1))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_leaves_the_picture_as_it_is_stored(exif):
    assert near(saved(BLOCKS, "JPEG", quality=100, subsampling=0, exif=exif), BLOCKS)


def test_what_is_transparent_lies_on_white():
    grey, alpha = np.indices((256, 256), np.uint8)
    wanted = np.rint(255 - (255 - grey) * (alpha / 255))[..., None].repeat(3, 2)
    for layers in ([grey, alpha], [grey, grey, grey, alpha]):
        assert np.array_equal(pixels(saved(np.dstack(layers))), wanted)
    palette = Image.fromarray(INDEX)
    palette.putpalette(COLOURS.tobytes())
    files = [saved(palette, transparency=5), saved(palette, "GIF", transparency=5)]
    for file in (*files, saved(BLOCKS, transparency=(0, 0, 0))):
        assert np.array_equal(pixels(file), np.where(INDEX[..., None] == 5, 255, BLOCKS))


def test_grey_cmyk_and_other_depths_become_rgb_of_8_bits():
    grey = NOISE[..., 0]
    wanted, deep = grey[..., None].repeat(3, 2), (NOISE.astype(">u2") * 257).astype(">u2")
    assert np.array_equal(pixels(saved(grey)), wanted)
    assert np.array_equal(pixels(saved(grey > 99)), (wanted > 99) * 255)
    assert np.array_equal(pixels(png(50, 40, 16, 0, [x.tobytes() for x in deep[..., 0]])), wanted)
    assert np.array_equal(pixels(png(50, 40, 16, 2, [x.tobytes() for x in deep])), NOISE)
    assert pixels(png(2, 1, 16, 0, [b"\1\0\1\1"], (b"tRNS", b"\1\0")))[0, :, 0].tolist() == [255, 1]
    for values in (grey.astype(np.int32), grey.astype(np.int32) * 257):
        assert np.array_equal(pixels(Image.fromarray(values)), wanted)
    inks = Image.frombytes("CMYK", (48, 32), np.dstack([255 - BLOCKS, INDEX * 0]).tobytes())
    assert near(saved(inks, "JPEG", quality=100), BLOCKS)
    assert np.array_equal(pixels(saved(NOISE[:1])), NOISE[:1])


def test_a_pillow_image_may_be_drawn_on_afterwards():
    image = Image.fromarray(BLOCKS)
    picture = Picture(image)
    image.paste("white", (0, 0, 9, 9))
    assert np.array_equal(picture.image, BLOCKS)


def test_a_file_that_was_seen_is_not_decoded_again(request):
    file = saved(NOISE)
    digest = Picture(file).digest
    request.getfixturevalue("undecoded")
    assert Picture(bytes(bytearray(file))).digest == digest


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is empty"),
        (b"Hello", "is in no known format"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "AVIF"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"<!DOCTYPE html><svg>", "HTML"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "PostScript"),
        *((saved(BLOCKS, kind), kind) for kind in ("BMP", "TIFF", "PDF")),
        *((saved(NOISE, kind)[:-300], "is damaged") for kind in ("PNG", "JPEG", "WEBP")),
        (flipped(saved(NOISE), 3000), "is damaged"),
        (png(9000, 9000, 8, 2, []), "9,000 by 9,000 pixels, and the limit is 80,000,000"),
        (png(70_000, 1, 8, 2, []), "65,535 on a side"),
        (saved(BLOCKS, "JPEG")[:-2] + b"\xff\xda" * 300 + b"\xff\xd9", "scans"),
        (lambda: saved(BLOCKS) + bytes(MOST_BYTES), "32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name_before_it_is_decoded(undecoded, file, cause):
    with pytest.raises(ForerunError, match=f"^picture 2 .*{cause}"):
        Picture(file() if callable(file) else file, "picture 2")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_any_damage_gives_a_picture_or_our_own_error(kind):
    file, rng, causes = saved(NOISE[:12, :12], kind), np.random.default_rng(1), []
    for at in rng.integers(12, len(file), 60):
        for damaged in (file[:at], file[:at] + rng.bytes(1) + file[at + 1 :]):
            try:
                assert len(Picture(damaged).digest) == 32
            except ForerunError as error:
                causes.append(str(error))
    assert len(causes) > 50
    assert all(cause.startswith("the picture ") for cause in causes)


def test_base64_is_read_as_people_send_it():
    file = saved(NOISE[:9, :9]) + b"\xfb\xff" * 3
    file += bytes(-len(file) % 3 + 1)  # so that it is padded
    text = base64.b64encode(file).decode()
    escaped = text.replace("+", "%2B").replace("/", "%2f").replace("=", "%3D")
    lines = base64.encodebytes(file).decode()
    for form in (text, text.rstrip("="), lines, lines.replace("\n", "\r\n"), text.replace("+", "-"), escaped):
        for start in ("", "data:image/jpeg;base64,", "DATA:;charset=utf-8;BASE64,", "data:image/png,"):
            assert PictureSources().data(start + form, "it") == file
    with pytest.raises(ForerunError, match="it is not valid base64"):
        PictureSources().data(f"data:image/png;base64,b'{text}'", "it")


def test_a_path_is_read_only_for_a_caller_whose_files_these_are(tmp_path, monkeypatch):
    (path := tmp_path / "a cat.png").write_bytes(saved(BLOCKS))
    monkeypatch.chdir(tmp_path)
    for source in (path, str(path), path.name, path.as_uri()):
        assert PictureSources(paths=True).picture(source, "it").size == (48, 32)
        with pytest.raises(ForerunError, match=r"no path is read|must be a data: URL"):
            PictureSources().picture(source, "it")
    with pytest.raises(ForerunError, match=r"cannot read it \(dog.png\): No such file"):
        PictureSources(paths=True).picture("dog.png", "it")


def test_pillow_is_imported_only_when_a_picture_comes():
    code = "import sys, forerun.llm, forerun.server.app, forerun.cli.repl; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
