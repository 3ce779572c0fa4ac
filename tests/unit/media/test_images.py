import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS
from handrail.protocols.python.values import read_file
from tests.support.clips import draw_frame, make_clip, make_picture


def never():
    return False


def save(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def assert_read_as_transformers_does(decoders, data):
    expected = load_image(Image.open(io.BytesIO(data)))
    picture = decoders.read_image(data, never)
    assert (picture.width, picture.height) == expected.size
    assert bytes(picture.rgb) == expected.tobytes()
    return picture


@pytest.mark.parametrize("size", [(1, 1), (33, 17)])
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_each_format_is_read(decoders, file_format, size):
    assert_read_as_transformers_does(decoders, make_picture(size, file_format=file_format))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_each_mode_becomes_rgb(decoders, mode):
    image = draw_frame(0, (33, 17))
    assert_read_as_transformers_does(decoders, save(image.convert(mode), "JPEG" if mode == "CMYK" else "PNG"))


@pytest.mark.parametrize(("file_format", "sample"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(decoders, file_format, sample):
    levels = np.arange(256).reshape(16, 16)
    picture = decoders.read_image(save(Image.fromarray((levels * 257).astype(sample)), file_format), never)
    assert bytes(picture.rgb) == levels.repeat(3).astype(np.uint8).tobytes()


def clear_then_black(mode):
    """Transparent black on the left, as most tools store it, and opaque black on the right."""
    image = Image.new("RGBA", (32, 16))
    image.paste("black", (16, 0, 32, 16))
    if mode in ("P", "PA"):
        indexed = Image.fromarray(np.asarray(image)[..., 3] // 255).convert("P")
        indexed.putpalette(bytes(6))
        indexed.info["transparency"] = 0
        return indexed if mode == "P" else Image.merge("PA", (indexed, image.getchannel("A")))
    return image.convert("LA").convert(mode) if mode == "La" else image.convert(mode)


def assert_white_then_black(picture):
    pixels = np.frombuffer(picture.rgb, np.uint8).reshape(picture.height, picture.width, 3)
    assert (pixels[:, 0].min(), pixels[:, -1].max()) == pytest.approx((255, 0), abs=3)


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [
        *(("PNG", mode) for mode in ("RGBA", "LA", "P")),
        *(("TIFF", mode) for mode in ("RGBA", "LA", "PA")),
        *(("GIF", "P"), ("WEBP", "RGBA"), ("AVIF", "RGBA")),
    ],
)
def test_what_is_transparent_is_white(decoders, file_format, mode):
    assert_white_then_black(decoders.read_image(save(clear_then_black(mode), file_format), never))


@pytest.mark.parametrize("mode", ["RGBA", "RGBa", "LA", "La", "P", "PA"])
def test_a_pillow_image_given_to_the_python_api_keeps_its_transparency(decoders, mode):
    assert_white_then_black(decoders.read_image(read_file(clear_then_black(mode)), never))


def test_a_translucent_pixel_is_blended_with_white(decoders):
    picture = decoders.read_image(save(Image.new("RGBA", (1, 1), (0, 100, 255, 51)), "PNG"), never)
    assert list(picture.rgb) == [204, 224, 255]


@pytest.mark.parametrize(
    ("bits", "channels", "row"),
    [
        (2, 1, "40"),
        (4, 1, "10"),
        (8, 1, "0100"),
        (16, 1, "00010000"),
        (8, 3, "010101000000"),
        (16, 3, "2001" * 3 + "0000" * 3),
    ],
)
def test_a_pngs_one_transparent_colour_is_white_at_every_depth(decoders, bits, channels, row):
    """The first of two pixels has that colour. Pillow writes few of these depths."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, bits, 2 if channels == 3 else 0, 0, 0, 0),
        b"tRNS": bytes.fromhex(row[:4] if bits == 16 else "0001") * channels,
        b"IDAT": zlib.compress(bytes.fromhex(f"00{row}")),
        b"IEND": b"",
    }
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
        for kind, data in chunks.items()
    )
    assert_white_then_black(decoders.read_image(file, never))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(decoders, file_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = save(draw_frame(0, (32, 16)), file_format, exif=exif)
    picture = assert_read_as_transformers_does(decoders, data)
    assert (picture.width, picture.height) == ((16, 32) if orientation > 4 else (32, 16))


def test_a_photo_that_holds_a_second_picture_is_read(decoders):
    first, second = draw_frame(0, (32, 16)), draw_frame(1, (32, 16))
    assert_read_as_transformers_does(decoders, save(first, "MPO", save_all=True, append_images=[second]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"<html>Not found</html>", "not an image", id="text"),
        pytest.param(make_clip(2), "not an image", id="video"),
        pytest.param(make_picture(file_format="JPEG2000"), "not an image", id="jpeg2000"),
        pytest.param(make_picture(file_format="EPS"), "not an image", id="eps"),
        pytest.param(make_picture()[:100], "damaged or cut short", id="cut png"),
        pytest.param(make_picture(file_format="JPEG")[:-200], "damaged or cut short", id="cut jpeg"),
    ],
)
def test_a_bad_file_is_refused_and_the_next_is_read(decoders, data, message):
    with pytest.raises(HandrailError, match=message) as caught:
        decoders.read_image(data, never)
    assert caught.value.code is ErrorCode.INVALID
    assert decoders.read_image(make_picture((5, 3)), never).width == 5


def test_the_largest_image_fits_in_the_childs_memory(decoders):
    image = Image.new("1", (8000, DEFAULT_LIMITS.max_image_pixels // 8000))
    picture = decoders.read_image(save(image, "PNG", transparency=0), never)
    assert len(picture.rgb) == 3 * DEFAULT_LIMITS.max_image_pixels


@pytest.mark.parametrize("size", [(8000, DEFAULT_LIMITS.max_image_pixels // 8000 + 1), (14000, 14000)])
def test_too_many_pixels_are_refused_from_the_header_alone(decoders, size):
    header = save(Image.new("1", size), "PNG")[:100]
    with pytest.raises(HandrailError, match="too many pixels; the limit is 64,000,000") as caught:
        decoders.read_image(header, never)
    assert caught.value.code is ErrorCode.TOO_LARGE
