"""Each kind of image file gives the pixels that a viewer shows, or one clear error."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from finetune.io.image_sources import BadImage
from finetune.io.images import decoded
from tests.support.launch import ROOT

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def raw_png(width, height, depth, colour, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


def shown(content):
    image = decoded(content)
    assert image.mode == "RGB" and not image.getexif()
    return np.asarray(image).astype(int)


# How a camera stores an upright picture, by the EXIF standard's table.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_a_photo_is_turned_upright(kind):
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        found = shown(saved(Image.fromarray(stored), kind, exif=exif, **options))
        assert np.abs(found - PIXELS).max() <= (5 if kind == "JPEG" else 0), orientation


def test_damaged_exif_is_passed_over():
    content = saved(Image.fromarray(PIXELS), exif=b"Exif\0\0nonsense")
    assert (shown(content) == PIXELS).all()


def test_sixteen_bits_are_scaled_and_not_clipped():
    wide = PIXELS.astype(np.uint16) * 257
    for kind in ("PNG", "TIFF"):
        assert (shown(saved(Image.fromarray(wide[..., 0]), kind)) == PIXELS[..., :1]).all()
    rows = [row.astype(">u2").tobytes() for row in wide]
    assert (shown(raw_png(24, 16, 16, 2, rows)) == PIXELS).all()


def test_cmyk_palette_and_one_bit():
    for kind in ("JPEG", "TIFF"):
        red = shown(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind))
        assert np.abs(red - [255, 0, 0]).max() <= 2
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([10, 20, 30, 40, 50, 60])
    for kind in ("PNG", "GIF"):
        assert shown(saved(palette, kind)).tolist() == [[[10, 20, 30], [40, 50, 60]]]
        assert shown(saved(palette, kind, transparency=0)).tolist() == [[[255] * 3, [40, 50, 60]]]
    assert shown(saved(Image.new("1", (1, 1), 1))).tolist() == [[[255] * 3]]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_what_is_transparent_is_white(mode):
    black = Image.new(mode, (3, 1))
    black.putalpha(Image.frombytes("L", (3, 1), bytes([0, 51, 255])))
    assert shown(saved(black)).tolist() == [[[255] * 3, [204] * 3, [0] * 3]]


WHOLE = Image.fromarray(PIXELS)
BAD = {
    "a cut PNG": (saved(WHOLE)[:-100], "cut short"),
    "a cut JPEG": (saved(WHOLE, "JPEG")[:-100], "cut short"),
    "nothing": (b"", "not an image"),
    "PostScript": (saved(WHOLE, "EPS"), "not an image"),
    "an animation": (saved(WHOLE, "GIF", save_all=True, append_images=[WHOLE.rotate(9)]), "frames"),
    "a sound": (b"RIFF\0\0\0\0WAVEfmt ", "is audio"),
    "a film": (b"\0\0\0\x18ftypmp42" + bytes(20), "is video"),
    "a PDF": (b"%PDF-1.7", "is a PDF"),
    "too wide": (raw_png(2**13 + 1, 2**13, 8, 2, []), "8,193 x 8,192, which is over the limit"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files(name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as many scripts do
    content, message = BAD[name]
    with pytest.raises(BadImage, match=message):
        decoded(content)


UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from finetune.data.formats.reading import read_file
from finetune.io.image_sources import BadImage, ImageSource
from finetune.io.images import checked
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
for name in sys.argv[2:]:
    try:
        checked(ImageSource(name, name))
    except BadImage as problem:
        print(problem)
print(next(read_file(Path(sys.argv[1])))[1])
"""


def test_bombs_are_refused_within_two_gigabytes(tmp_path):
    edge = 30_000  # 2.7 GB in RGB
    (tmp_path / "bomb.png").write_bytes(raw_png(edge, edge, 1, 0, [bytes(edge // 8)] * edge))
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(3 * 10**9)
    (tmp_path / "a.jsonl").write_text('{"image": "data:image/png;base64,' + "A" * 2**25 + '"}\n')
    paths = [tmp_path / name for name in ("a.jsonl", "bomb.png", "huge.png")]
    command = [sys.executable, "-c", UNDER_A_CAP, *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    bomb, huge, record = done.stdout.splitlines()
    assert "over the limit of 67,108,864 pixels" in bomb
    assert "over the limit of 256 MiB" in huge
    assert "keep its images in files" in record
