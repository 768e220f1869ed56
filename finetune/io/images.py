"""Decodes an image as a viewer shows it, and knows it from then on by a digest of its pixels."""

import base64
import hashlib
import io
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from finetune.errors import BadData, brief
from finetune.io import cache_folder
from finetune.io.image_sources import (
    BadImage,
    ImageSource,
    copy_path,
    download,
    is_url,
    read_bytes,
    store_copy,
)

MOST_PIXELS = 2**26
# Pillow has more, some of which it opens by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_LIMIT = f"the limit of {MOST_PIXELS:,} pixels. Scale it down"
_MIME_TYPES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF....WEBP": "image/webp",
}
# The first bytes of what is often given in an image's place, and what to say of it.
_OTHER_FILES = {
    rb"....ftyp(hei[cx]|mif1)": "is a HEIC photo, which is not read. Save it as JPEG",
    rb"RIFF....WAVE|ID3|OggS|fLaC|....ftypM4A": "is audio, which can't be trained on. Remove it",
    rb"RIFF....AVI|\x1aE\xdf\xa3|....ftyp(?!avi)": "is video, which can't be trained on. Remove it",
    rb"%PDF": "is a PDF. Save each of its pages as an image",
    rb"version https://git-lfs": "is only a Git LFS pointer. Run git lfs pull",
}
_TURNS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns of a damaged tag or a large size without naming the file. Threads decode too, so
# the filter can't be set around each call.
warnings.filterwarnings("ignore", module=r"PIL\.")


class CheckedImage(NamedTuple):
    """An image that has been decoded once without an error."""

    id: int  # of its tokens: see model/images.py
    width: int
    height: int
    path: str
    sha256: str  # of the file

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def read(self) -> bytes:
        """Returns the file's bytes as they were when it was checked, from it or from its copy."""
        for path in (Path(self.path), copy_path(self.sha256)):
            with suppress(BadImage):
                content = read_bytes(path)
                if hashlib.sha256(content).hexdigest() == self.sha256:
                    return content
        raise BadData(
            f"{self.path} was changed or removed while the command ran. Put it back as it was, and "
            "run the same command again."
        )


# The images that this process has checked, or found in a token cache. An id is a digest of the
# pixels, so it means the same image wherever it turns up.
known: dict[int, CheckedImage] = {}
_by_sha256: dict[str, CheckedImage] = {}


def remember(image: CheckedImage) -> None:
    known[image.id] = _by_sha256[image.sha256] = image


def checked(source: ImageSource) -> CheckedImage:
    """Reads and decodes an image, unless the same bytes were decoded before. Raises BadImage."""
    if source.outcome is None:
        try:
            source.outcome = _check(source)
        except BadImage as problem:
            source.outcome = str(problem)
    if isinstance(source.outcome, str):
        raise BadImage(source.outcome)
    remember(source.outcome)
    return source.outcome


def _check(source: ImageSource) -> CheckedImage:
    """Checks an image. The cache keeps a record's or a URL's bytes, but only if they are good."""
    if source.content is not None:
        return _identified(source.content, "")._replace(path=str(store_copy(source.content)))
    path = source.file()
    try:
        return _identified(read_bytes(path), str(path))
    except BadImage:
        if not is_url(source.location):
            raise
    content = download(source.location, source.hosts)
    image = _identified(content, str(path))
    cache_folder.store(path.name, content)
    return image


def _identified(content: bytes, path: str) -> CheckedImage:
    sha256 = hashlib.sha256(content).hexdigest()
    if sha256 in _by_sha256:
        return _by_sha256[sha256]._replace(path=path)
    pixels = decoded(content)
    digest = hashlib.sha256(repr(pixels.size).encode())
    digest.update(pixels.tobytes())
    token = -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)
    return CheckedImage(token, *pixels.size, path, sha256)


def decoded(content: bytes) -> Image.Image:
    """Returns the image upright and in RGB. Raises BadImage."""
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # a user's function or a library may have set it
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _require_small(image)
        # A camera's JPEG may have further frames, which are previews and depth maps.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise BadImage("has several frames or pages. Save each as an image of its own")
        return _as_shown(image)
    except Image.DecompressionBombError:
        raise BadImage(f"is over {_LIMIT}") from None
    except UnidentifiedImageError:
        for opening, cause in _OTHER_FILES.items():
            if re.match(opening, content, re.DOTALL):
                raise BadImage(cause) from None
        raise BadImage(
            f"is not an image, or is damaged. Give one of {', '.join(_FORMATS)}"
        ) from None
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise BadImage(f"is cut short or damaged ({brief(error, 80)}). Get it again") from None


def data_url(image: bytes | Image.Image) -> str:
    """Returns a file's bytes, or a Pillow image as it is shown, as text that JSON can hold."""
    if isinstance(image, Image.Image):
        _require_small(image)
        file = io.BytesIO()
        _as_shown(image).save(file, "PNG", compress_level=1)
        image = file.getvalue()
    kinds = (kind for opening, kind in _MIME_TYPES.items() if re.match(opening, image, re.DOTALL))
    return (
        f"data:{next(kinds, 'application/octet-stream')};base64,{base64.b64encode(image).decode()}"
    )


def _require_small(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise BadImage(f"is {image.width:,} x {image.height:,}, which is over {_LIMIT}")


def _as_shown(image: Image.Image) -> Image.Image:
    """Returns a copy that is upright and in RGB, with no tag that could turn it a second time."""
    image.load()
    turn = None
    with suppress(Exception):  # a viewer passes over damaged tags
        turn = _TURNS_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    shown = _in_rgb(image)
    if turn is not None:
        shown = shown.transpose(turn)
    shown.info = {}
    return shown


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise BadImage(f"has values outside 0 to {white:,}. Save it with 8 or 16 bits")
        grey = (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # a viewer passes over a damaged profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[assignment]
    elif image.has_transparency_data:
        over = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(over, mask=over)
    return image.convert("RGB")
