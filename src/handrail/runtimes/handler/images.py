"""Images in and out. Pillow is imported only here, and only once an image has arrived."""

import io
import sys
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_IMAGE_PIXELS, MAX_MEDIA_ITEMS

# Left to itself, Pillow would also hand PostScript to Ghostscript, and decode icons of unknown size.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF", "PPM", "JPEG2000", "TGA")


def is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def save_image(image: Any, image_format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format=image_format)
    return file.getvalue()


class ImageReader:
    """The images of a request share one budget, as the handler holds them all at once."""

    def __init__(self) -> None:
        self._pixels = 0
        self._count = 0

    def read(self, data: bytes) -> Any:
        """The first frame in RGB, and not turned by its EXIF tag: handlers expect exactly that."""
        pillow = _import_pillow()
        formats = [name for name in _FORMATS if name in pillow.OPEN]
        try:
            with pillow.open(io.BytesIO(data), formats=formats) as image:
                self._admit(image.width * image.height)
                return image.convert("RGB")
        except HandrailError:
            raise
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
            raise _too_many_pixels() from error
        except pillow.UnidentifiedImageError as error:
            message = f"The image is damaged, or in none of these formats: {', '.join(formats)}."
            raise HandrailError(message) from error
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise HandrailError(f"The image cannot be decoded: {error}.") from error

    def _admit(self, pixels: int) -> None:
        self._pixels += pixels
        self._count += 1
        if self._pixels > MAX_IMAGE_PIXELS:
            raise _too_many_pixels()
        if self._count > MAX_MEDIA_ITEMS:
            raise HandrailError(f"A request may hold up to {MAX_MEDIA_ITEMS} images.", ErrorCode.TOO_LARGE)


def _too_many_pixels() -> HandrailError:
    message = f"The images of a request may have up to {MAX_IMAGE_PIXELS:,} pixels in all."
    return HandrailError(message, ErrorCode.TOO_LARGE)


def _import_pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        message = "An image body needs Pillow, which this model lacks: add 'pillow' to its requirements.txt."
        raise HandrailError(message, ErrorCode.UNSUPPORTED) from error
    Image.init()
    return Image
