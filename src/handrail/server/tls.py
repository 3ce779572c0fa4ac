"""A certificate and its key, checked once and held in the forms that HTTP and gRPC take."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from handrail.core.errors import HandrailError
from handrail.settings.options import TlsFiles


@dataclass(frozen=True, slots=True)
class Tls:
    context: ssl.SSLContext
    http2_context: ssl.SSLContext


def load_tls(files: TlsFiles) -> Tls:
    _check_pem("--tls-cert", files.certificate, "CERTIFICATE")
    _check_pem("--tls-key", files.key, "PRIVATE KEY")
    tls = Tls(_load_context(files), _load_context(files))
    tls.http2_context.set_alpn_protocols(["h2"])
    return tls


def _load_context(files: TlsFiles) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(files.certificate, files.key, password=_refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise HandrailError("--tls-key is not the key of the first certificate in --tls-cert.") from error
        cause = error.reason.lower().replace("_", " ") if error.reason else "one of them is damaged"
        raise HandrailError(f"--tls-cert and --tls-key cannot be used: {cause}.") from error
    return context


def _check_pem(flag: str, file: str, label: str) -> None:
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        raise HandrailError(f"{flag} names '{file}', which cannot be read: {error.strerror}.") from error
    if f"{label}-----".encode() not in data:
        raise HandrailError(f"{flag} names '{file}', which holds no {label.lower()} in PEM form.")


def _refuse_password() -> NoReturn:
    """OpenSSL would ask on the terminal."""
    raise HandrailError("--tls-key is encrypted; give it without a password, as `openssl pkey` writes it.")
