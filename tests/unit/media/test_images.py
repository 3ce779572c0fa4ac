import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS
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
    picture = decoders.read_image(
        save(Image.new("1", (8000, DEFAULT_LIMITS.max_image_pixels // 8000)), "PNG"), never
    )
    assert len(picture.rgb) == 3 * DEFAULT_LIMITS.max_image_pixels


@pytest.mark.parametrize("size", [(8000, DEFAULT_LIMITS.max_image_pixels // 8000 + 1), (14000, 14000)])
def test_too_many_pixels_are_refused_from_the_header_alone(decoders, size):
    header = save(Image.new("1", size), "PNG")[:100]
    with pytest.raises(HandrailError, match="too many pixels; the limit is 64,000,000") as caught:
        decoders.read_image(header, never)
    assert caught.value.code is ErrorCode.TOO_LARGE
