"""Tells an image, a sound or a clip by its first bytes."""

import re

from handrail.core.records import Buffer

# The first match wins, so the brands of the MP4 family come before the family itself.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/tiff": rb"II[*+]\x00|MM\x00[*+]",
    "image/bmp": rb"BM.{12}[\x0c-\x7c]\x00\x00\x00",
    "image/avif": rb"....ftypavi[fs]",
    "image/heif": rb"....ftyp(?:hei[cx]|mif1)",
    "audio/wav": rb"(?:RIFF|RF64)....WAVE",
    "audio/flac": rb"fLaC[\x00\x80]",
    "audio/ogg": rb"OggS\x00",
    "audio/aiff": rb"FORM....AIF[FC]",
    "audio/amr": rb"#!AMR",
    "audio/aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd]",
    "audio/mp4": rb"....ftypM4[AB] ",
    "video/quicktime": rb"....ftypqt  |\x00...(?:moov|mdat|wide)",
    "video/mp4": rb"\x00...ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3.{0,48}webm",
    "video/x-matroska": rb"\x1a\x45\xdf\xa3",
    "video/x-msvideo": rb"RIFF....AVI ",
    "video/x-flv": rb"FLV\x01",
    "video/mpeg": rb"\x00\x00\x01[\xb3\xba]",
    "video/mp2t": rb"G[\x00\x40].{186}G.{187}G",
}


def detect_media_type(data: Buffer) -> str | None:
    start = bytes(data[:512])
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, start, re.DOTALL)), None)
