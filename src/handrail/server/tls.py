"""A certificate and its key, checked once and held in the forms that HTTP and gRPC take."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from handrail.core.errors import HandrailError
from handrail.settings.options import TlsFiles


@dataclass(frozen=True, slots=True)
class Tls:
    context: ssl.SSLContext
    certificate: bytes
    key: bytes = field(repr=False)


def load_tls(files: TlsFiles) -> Tls:
    certificate = _read("--tls-cert", files.certificate, "CERTIFICATE")
    key = _read("--tls-key", files.key, "PRIVATE KEY")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(files.certificate, files.key, password=_refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise HandrailError("--tls-key is not the key of the first certificate in --tls-cert.") from error
        cause = error.reason.lower().replace("_", " ") if error.reason else "one of them is damaged"
        raise HandrailError(f"--tls-cert and --tls-key cannot be used: {cause}.") from error
    return Tls(context, certificate, key)


def _read(flag: str, file: str, label: str) -> bytes:
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        raise HandrailError(f"{flag} names '{file}', which cannot be read: {error.strerror}.") from error
    if f"{label}-----".encode() not in data:
        raise HandrailError(f"{flag} names '{file}', which holds no {label.lower()} in PEM form.")
    return data


def _refuse_password() -> NoReturn:
    """OpenSSL would ask on the terminal, and gRPC cannot decrypt a key at all."""
    raise HandrailError("--tls-key is encrypted; give it without a password, as `openssl pkey` writes it.")
