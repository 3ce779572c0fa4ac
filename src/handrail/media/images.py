"""Decodes a still image. Runs in the child."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from handrail.core.codec import Buffer
from handrail.core.errors import HandrailError
from handrail.core.limits import past_limit
from handrail.media.records import Picture

# Pillow knows dozens more, among them JPEG 2000 and EPS, for which it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def read_image(data: Buffer, max_pixels: int) -> Picture:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            # Only the header has been read so far.
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # `convert` would clip, and leave it almost all white
                levels = image.convert("I").point(lambda level: level / 257 + 0.5)
                return Picture(image.width, image.height, levels.convert("RGB").tobytes())
            rgb = image if image.mode == "RGB" else image.convert("RGB")
            return Picture(rgb.width, rgb.height, rgb.tobytes())
    except UnidentifiedImageError:
        raise HandrailError(
            "The file is not an image in a supported format (JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF)."
        ) from None
    except Image.DecompressionBombError:
        raise past_limit("The image has too many pixels", max_pixels, "--max-pixels") from None
    except MemoryError:
        raise
    except Exception:
        # Each of Pillow's readers fails in its own way: OSError, SyntaxError, ValueError, struct.error.
        raise HandrailError("The image is damaged or cut short.") from None
