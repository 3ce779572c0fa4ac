"""The `[[keys]]` of a settings file, and the table that a server makes of them."""

import os

import pytest

from handrail.core.errors import HandrailError
from handrail.server.keys import Keys
from handrail.settings.declarations import SettingValues
from handrail.settings.setting import RUN
from handrail.settings.sources import read_sources

ADA = '[[keys]]\nname = "ada"\n'
BOB = '[[keys]]\nname = "bob"\n'
SECRET = 'secret = "sk-hush"\n'


@pytest.fixture
def sources(tmp_path):
    def read(text):
        (tmp_path / "site.toml").write_text(text)
        return read_sources([str(tmp_path / "site.toml")], SettingValues())

    return read


@pytest.fixture
def access(sources):
    return lambda text: sources(text).settings().server.access


def caller(keys, secret):
    admission = keys.admit(f"Bearer {secret}".encode(), b"")
    return None if admission.objection else admission.caller


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('keys = ["sk-hush"]', r"starts with the line \[\[keys\]\]"),
        ("[[keys]]\n" + SECRET, "key 1: it needs a name"),
        ('[[keys]]\nname = "a\\nb"\n' + SECRET, "it needs a name"),
        ('[[keys]]\nname = "key-1"\n' + SECRET, "those of the keys of --api-key"),
        (ADA, "exactly one of"),
        (ADA + SECRET + 'secret-env = "A"', "exactly one of"),
        (ADA + 'secret = ""', "not empty"),
        (ADA + 'secret = "sk-hush hush"', "printable ASCII"),
        (ADA + 'secret-env = "sk-hush"', "the name of a variable"),
        (ADA + 'secret-env = "NO_SUCH_VARIABLE"', "'ada' is unset or empty"),
        (ADA + 'secret-env = "HANDRAIL_API_KEY"', "have every right"),
        (ADA + 'secret-file = "sk-hush"', "Cannot read the secret-file of the key 'ada': No such file"),
        (ADA + f'secret-file = "{os.devnull}"', "'ada' is empty"),
        (ADA + SECRET + 'model = ["chat"]', "did you mean 'models'"),
        (ADA + "sk-hush = true", "only the fields"),
        (ADA + SECRET + "models = []", "leave it out to allow every model"),
        (ADA + SECRET + 'admin = "no"', "true or false"),
        (ADA + SECRET + 'admin = true\nmodels = "chat"', "remove admin or models"),
        (ADA + SECRET + ADA + 'secret = "other"', "key 2: an earlier key is named 'ada'"),
        (ADA + SECRET + BOB + SECRET, "'ada' and 'bob' have the same secret"),
        ('api-key = "sk-hush"\n' + ADA + SECRET, "'key-1' and 'ada' have the same secret"),
    ],
)
def test_a_wrong_key_stops_the_start_and_no_secret_is_quoted(access, text, cause):
    with pytest.raises(HandrailError, match=cause) as refusal:
        Keys(access(text))
    assert "hush" not in refusal.value.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_file_is_read_as_an_editor_saved_it(access, tmp_path, encoding):
    (tmp_path / "ada.txt").write_bytes("sk-hush\r\n".encode(encoding))
    assert caller(Keys(access(ADA + 'secret-file = "ada.txt"')), "sk-hush").name == "ada"


def test_a_new_table_takes_effect_whole_or_not_at_all(access, monkeypatch):
    monkeypatch.setenv("ADA_KEY", "sk-ada")
    ada = ADA + 'secret-env = "ADA_KEY"\n'
    keys = Keys(first := access(ada + "admin = true\n" + BOB + SECRET))
    before = caller(keys, "sk-ada")
    assert (before.is_admin, "ADA_KEY" in os.environ, "hush" in repr(first)) == (True, False, False)
    for text, cause in (("", "open to all"), (ada + BOB + 'secret-file = "gone"', "Cannot read")):
        with pytest.raises(HandrailError, match=cause):
            keys.replace(access(text))
        assert (caller(keys, "sk-ada"), caller(keys, "sk-hush").name) == (before, "bob")
    keys.replace(access(ada + 'models = "chat"'))
    after = caller(keys, "sk-ada")
    assert (after.is_admin, after.models, after.scope) == (False, ("chat",), before.scope)
    assert caller(keys, "sk-hush") is None


def test_a_command_with_no_server_keeps_the_variables_from_its_workers(sources):
    settings = (
        sources('[[models]]\ntarget = "./m"\n' + ADA + 'secret-env = "ADA_KEY"').only_for(RUN).settings()
    )
    assert settings.targets[0].settings.environment["ADA_KEY"] == ""
