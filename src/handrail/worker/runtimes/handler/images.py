"""Images in and out. Pillow is imported only here, and only once an image has arrived."""

import io
import sys
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits, past_limit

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

    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._pixels = 0
        self._count = 0

    def read(self, data: bytes) -> Any:
        """The first frame in RGB, and not turned by its EXIF tag: handlers expect exactly that."""
        pillow = _import_pillow()
        if pillow.MAX_IMAGE_PIXELS and self._limits.max_image_pixels > DEFAULT_LIMITS.max_image_pixels:
            # Pillow's own limit would undercut the operator's.
            pillow.MAX_IMAGE_PIXELS = max(pillow.MAX_IMAGE_PIXELS, self._limits.max_image_pixels)
        formats = [name for name in _FORMATS if name in pillow.OPEN]
        try:
            with pillow.open(io.BytesIO(data), formats=formats) as image:
                self._admit(image.width * image.height)
                return image.convert("RGB")
        except HandrailError:
            raise
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
            raise too_many_pixels(self._limits) from error
        except pillow.UnidentifiedImageError as error:
            message = f"The image is damaged, or in none of these formats: {', '.join(formats)}."
            raise HandrailError(message) from error
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise HandrailError(f"The image cannot be decoded: {error}.") from error

    def _admit(self, pixels: int) -> None:
        self._pixels += pixels
        self._count += 1
        if self._pixels > self._limits.max_image_pixels:
            raise too_many_pixels(self._limits)
        if self._count > self._limits.max_media_items:
            raise past_limit(
                "The request has too many images", self._limits.max_media_items, "--max-media-items"
            )


def too_many_pixels(limits: RequestLimits) -> HandrailError:
    return past_limit(
        "The request's images have too many pixels in all", limits.max_image_pixels, "--max-pixels"
    )


def _import_pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        message = "An image body needs Pillow, which this model lacks: add 'pillow' to its requirements.txt."
        raise HandrailError(message, ErrorCode.UNSUPPORTED) from error
    Image.init()
    return Image
