"""Decodes a still image. Runs in the child."""

import io

from PIL import Image, ImageFile, ImageMath, ImageOps, UnidentifiedImageError

from handrail.core.errors import HandrailError
from handrail.core.limits import past_limit
from handrail.core.records import Buffer
from handrail.media.records import Picture

# Pillow knows dozens more, among them JPEG 2000 and EPS, for which it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def read_image(data: Buffer, max_pixels: int) -> Picture:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            # Only the header has been read so far.
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            _scale_transparent_colour(image)
            ImageOps.exif_transpose(image, in_place=True)
            rgb = over_white(_scale_grey(image) if image.mode.startswith("I;16") else image)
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


def over_white(image: Image.Image) -> Image.Image:
    """In RGB, as a page shows it. The colour stored under a transparent pixel is mostly black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _scale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """A PNG may name one. Pillow scales the pixels to 8 bits, and leaves that colour as it is stored."""
    if image.format != "PNG" or (colour := image.info.get("transparency")) is None:
        return
    match image.tile[0].args:
        case "L;2":
            image.info["transparency"] = colour * 85
        case "L;4":
            image.info["transparency"] = colour * 17
        case "RGB;16B":
            image.info["transparency"] = tuple(level >> 8 for level in colour)


def _scale_grey(image: Image.Image) -> Image.Image:
    """From 16 bits, which `convert` would clip, leaving the picture almost all white."""
    clear, levels = image.info.pop("transparency", None), image.convert("I")
    grey = levels.point(lambda level: level / 257 + 0.5).convert("L")
    if clear is not None:
        grey.putalpha(
            ImageMath.lambda_eval(lambda _: (_["levels"] != clear) * 255, levels=levels).convert("L")
        )
    return grey
