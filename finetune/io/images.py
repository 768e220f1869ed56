"""Decodes an image as a viewer shows it, and knows it from then on by a digest of its pixels."""

import hashlib
import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from finetune.errors import BadData, brief
from finetune.io.image_sources import BadImage, ImageSource, copy_path, read_bytes

MOST_PIXELS = 2**26
# Pillow has more, some of which it opens by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_LIMIT = f"the limit of {MOST_PIXELS:,} pixels. Scale it down"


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
    path = source.local_path()
    content = read_bytes(path)
    sha256 = hashlib.sha256(content).hexdigest()
    if sha256 in _by_sha256:
        image = _by_sha256[sha256]._replace(path=str(path))
    else:
        pixels = decoded(content)
        digest = hashlib.sha256(repr(pixels.size).encode())
        digest.update(pixels.tobytes())
        token = -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)
        image = CheckedImage(token, *pixels.size, str(path), sha256)
    remember(image)
    return image


def decoded(content: bytes) -> Image.Image:
    """Returns the image upright and in RGB. Raises BadImage."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise BadImage(f"is {image.width:,} x {image.height:,}, which is over {_LIMIT}")
            # A camera's JPEG may have further frames, which are previews and depth maps.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise BadImage("has several frames or pages. Save each as an image of its own")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
    except Image.DecompressionBombError:
        raise BadImage(f"is over {_LIMIT}") from None
    except UnidentifiedImageError:
        raise BadImage(
            f"is not an image, or is damaged. Give one of {', '.join(_FORMATS)}"
        ) from None
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise BadImage(f"is cut short or damaged ({brief(error, 80)}). Get it again") from None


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
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info.clear()  # so that nothing turns it a second time
    return image
