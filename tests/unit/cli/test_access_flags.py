import logging
import re

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from handrail.app.serve import warn_if_exposed
from handrail.cli.flags import read_flags, remove_key_variable
from handrail.core.errors import HandrailError
from handrail.server.tls import load_tls
from handrail.settings.options import AccessOptions, TlsFiles
from handrail.settings.resolve import resolve


def options(keys=(), origins=(), hosts=()):
    return resolve(read_flags({"api_key": keys, "cors_origin": origins, "allowed_host": hosts})).server.access


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"keys": ["good", ""]}, "--api-key is empty"),
        ({"keys": ["two words"]}, "printable ASCII"),
        ({"keys": ["clé"]}, "printable ASCII"),
        ({"origins": ["app.example"]}, "SCHEME://HOST"),
        ({"origins": ["https://app.example/page"]}, "SCHEME://HOST"),
        ({"origins": ["https://*.example"]}, "SCHEME://HOST"),
        ({"hosts": ["api.example:8000"]}, "no scheme or port"),
    ],
)
def test_a_value_that_could_never_match_is_refused(given, cause):
    with pytest.raises(HandrailError, match=cause):
        options(**given)


def test_an_empty_variable_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("HANDRAIL_API_KEY", "")
    with pytest.raises(HandrailError, match="HANDRAIL_API_KEY is empty"):
        remove_key_variable(())


def test_origins_and_hosts_are_spelt_as_a_browser_would():
    access = options(origins=["HTTPS://App.example:443/", "http://[::1]:3000", "*"], hosts=["API.example"])
    assert access.cors_origins == ("https://app.example", "http://[::1]:3000", "*")
    assert access.allowed_hosts == ("api.example",)


@pytest.mark.parametrize(
    ("addresses", "access", "warnings"),
    [
        (["127.0.0.1:1", "[::1]:2"], AccessOptions(), []),
        (["127.0.0.1:1", "0.0.0.0:2", "[::]:3"], AccessOptions(), ["reach 0.0.0.0:2 or [::]:3 can"]),
        (["0.0.0.0:1"], AccessOptions(("key",), cors_origins=("*",)), []),
        (["127.0.0.1:1"], AccessOptions(cors_origins=("*",)), ["any web page"]),
    ],
)
def test_a_keyless_server_that_others_can_reach_warns(caplog, addresses, access, warnings):
    with caplog.at_level(logging.WARNING):
        warn_if_exposed(addresses, access)
    assert all(part in message for part, message in zip(warnings, caplog.messages, strict=True))


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("absent", "key", "cannot be read: No such file"),
        ("key", "key", "holds no certificate"),
        ("cert", "cert", "holds no private key"),
        ("cert", "other", "is not the key of the first certificate"),
        ("cert", "locked", "is encrypted"),
        ("cut", "key", "cannot be used"),
    ],
)
def test_bad_tls_files_are_explained(tmp_path, certificate, key, cause):
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    right_key, chain = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    locked = serialization.load_pem_private_key(right_key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"x"),
    )
    files = {"cert": chain, "key": right_key, "other": authority.private_key_pem.bytes(), "locked": locked}
    for name, data in (files | {"cut": chain[:200]}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(HandrailError, match=re.escape(cause)):
        load_tls(TlsFiles(str(tmp_path / certificate), str(tmp_path / key)))
