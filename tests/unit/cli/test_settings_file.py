"""What a `.toml` TARGET becomes. Nothing is started."""

import json
import re
from pathlib import Path

import pytest

from handrail.app.check import check
from handrail.app.manager import plan_manager
from handrail.app.targets import resolve_targets
from handrail.app.triton_targets import TritonTargets
from handrail.core.errors import HandrailError
from handrail.core.limits import QueueLimits
from handrail.core.specs import Weights
from handrail.settings.declarations import SETTINGS
from handrail.settings.keywords import read_keywords
from tests.support.servers import write_files

MODEL = '[[models]]\ntarget = "./echo"\n'
CHAT = '[[models]]\ntarget = "./chat"\n'
HANDLER = """
    class EndpointHandler:
        def __init__(self, path):
            pass

        def __call__(self, data):
            return data
"""
TENSORS = """
    backend: "python"
    input {name: "X" data_type: TYPE_FP32 dims: 1}
    output {name: "Y" data_type: TYPE_FP32 dims: 1}
"""


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """The file's folder, which is not the working one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    files = {
        "echo/handler.py": HANDLER,
        "chat/config.json": json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}),
        "pirate/adapter_config.json": "{}",
        "repository/net/config.pbtxt": TENSORS,
        "repository/net/1/model.py": "class TritonPythonModel: ...",
        "gpu/config.pbtxt": TENSORS + " instance_group {kind: KIND_GPU}",
        "gpu/1/model.py": "class TritonPythonModel: ...",
    }
    return write_files(tmp_path / "mon été", files)


@pytest.fixture
def load(launch, site):
    def load(text, line="{}"):
        (site / "m.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return launch(line.format("'mon été/m.toml'"))[:2]

    return load


@pytest.fixture(scope="module")
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs/reference/settings.md").read_text(encoding="utf-8")


def test_the_manuals_example(load, site, page):
    settings, listeners = load(re.search("```toml\n(.*?)```", page, re.DOTALL)[1])
    chat, captioner = settings.targets
    assert listeners.http.port == 8080
    assert (chat.text, captioner.text) == ("chat=HuggingFaceTB/SmolLM2-135M-Instruct", f"{site}/captioner")
    assert (chat.settings.engine.weights, chat.settings.queue.timeout_s) == (Weights.INT4, 60)
    assert (chat.adapters, captioner.adapters) == ({"pirate": f"{site}/adapters/pirate"}, {})
    assert (captioner.settings.code.workers, captioner.settings.queue.timeout_s) == (2, 300)
    assert (chat.settings.environment, captioner.settings.environment) == ({}, {"THRESHOLD": "0.5"})


def test_no_flag_takes_a_key_of_the_files_own():
    assert not {"--version", "--models", "--target", "--name"} & SETTINGS.keys()


def test_a_file_and_a_command_line_give_the_same_settings(load, launch, site):
    from_file = load("""
        host = "0.0.0.0"
        cors-origin = "HTTPS://App.example:443"
        api-key = ["a", "b"]
        access-log = true
        allow-metrics = false
        log-verbose = 1
        max-body-size = 1000
        cache-memory = "1.5GiB"
        timeout = 0.5
        env = { A = "b=c" }
    """)
    settings, listeners, _ = launch(
        "--host 0.0.0.0 --cors-origin https://app.example --api-key a --api-key b --access-log "
        "--log-verbose 1 --allow-metrics off --max-body-size 1kB --cache-memory 1536MiB --timeout .5 "
        "--env A=b=c"
    )
    assert (from_file[0].model, from_file[0].triton, from_file[1]) == (
        settings.model,
        settings.triton,
        listeners,
    )
    assert (settings.model.engine.cache_bytes, listeners.access.api_keys) == (3 * 2**29, ("a", "b"))


def test_the_queues_defaults_are_those_of_its_limits(load):
    assert load(MODEL)[0].targets[0].settings.queue == QueueLimits()


def test_a_flag_beats_a_models_setting_which_beats_the_top_level(load, monkeypatch):
    monkeypatch.setenv("HANDRAIL_API_KEY", "variable")
    text = f"""
        port = 1
        api-key = "file"
        workers = 2
        timeout = 2
        compat = true
        trust-remote-code = true
        media-host = ["top"]
        env = {{ A = "top", B = "top", C = "top" }}
        {MODEL}
        workers = 3
        timeout = 3
        compat = false
        trust-remote-code = false
        media-host = []
        env = {{ B = "own", C = "own" }}
    """
    settings, listeners = load(text, "before {} after --timeout 4 --env C=flag --http-port 9")
    before, own, after = (target.settings for target in settings.targets)
    assert (listeners.http.port, listeners.access.api_keys) == (9, ("variable",))
    assert (own.code.workers, own.queue.timeout_s, own.code.compat, own.engine.fetching.hosts) == (
        3,
        4,
        False,
        (),
    )
    assert own.environment == {"A": "top", "B": "own", "C": "flag", "HF_TRUST_REMOTE_CODE": "0"}
    assert before == after == settings.model
    assert (after.code.workers, after.queue.timeout_s, after.code.compat) == (2, 4, True)


@pytest.mark.parametrize("word", ["none", "lookup"])
def test_a_folder_does_not_hide_a_way_of_drafting(load, site, word):
    for folder in (Path.cwd(), site):
        (folder / word).mkdir()
        assert load(f'draft = "{word}"\n{CHAT}')[0].model.engine.draft == word
    assert load(f'draft = "./{word}"\n{CHAT}')[0].model.engine.draft == str(site / word)
    assert read_keywords("org/chat", {"draft": word}).model.engine.draft == word


def test_paths_start_from_the_file(load, site):
    settings, listeners = load("""
        tls-cert = "cert.pem"
        tls-key = "~/key.pem"
        model-repository = "repository"
        log-file = "../log"
        media-root = "."
        python = "python3"
        alias = { "org/a" = "chat" }
        lora = { here = "pirate", there = "org/pirate" }
        [[models]]
        target = "echo"
        python = ".venv"
    """)
    (target,), shared = settings.targets, settings.model
    assert (listeners.access.tls.certificate, listeners.access.tls.key) == (
        f"{site}/cert.pem",
        f"{Path.home()}/key.pem",
    )
    assert (settings.triton.repositories, settings.triton.log.file) == (
        (f"{site}/repository",),
        f"{site.parent}/log",
    )
    assert (shared.engine.fetching.root, shared.aliases) == (str(site), {"org/a": f"{site}/chat"})
    assert settings.adapters == {"here": f"{site}/pirate", "there": "org/pirate"}
    assert (target.text, target.settings.code.python, shared.code.python) == (
        f"{site}/echo",
        f"{site}/.venv",
        "python3",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(load, encoding):
    text = f'# café\n{MODEL}name = "écho"\n[models.env]\nGREETING = "你好"\n'.replace("\n", "\r\n")
    (target,) = load(text.encode(encoding))[0].targets
    assert (target.text.partition("=")[0], target.settings.environment) == ("écho", {"GREETING": "你好"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port = 1\r\nhost = here\r\n", "m.toml, line 2, column 8: this is not valid TOML"),
        ("port = 1\nenv = [\n", "m.toml, line 2: this is not valid TOML"),
        (b"port = 1\n# caf\xe9\n", "m.toml, line 2: the text is not UTF-8"),
        pytest.param("port = " + "[" * 5000, "m.toml: this is not valid TOML", id="deep"),
        ("version = 2\nnew-setting = 1", "its format is version 2, and this Handrail reads up to 1"),
        ("version = true", "write version = 1"),
        ("prot = 1", "m.toml: there is no setting 'prot'; did you mean 'port'?"),
        (
            f"{MODEL}{MODEL}MAX_QUEUE = 1",
            "model 2 ('./echo'): there is no setting 'MAX_QUEUE'; did you mean 'max-queue'?",
        ),
        ('[[model]]\ntarget = "a"', "did you mean 'models'?"),
        ('[[models]]\ntraget = "a"', "did you mean 'target'?"),
        ('"\\u001b" = 1', r"there is no setting '\x1b'; the settings are the flags"),
        ("http-thread-count = 1", "there is no setting"),
        ("http-port = 1", "http-port is written port"),
        ('[models.a]\ntarget = "a"', "each model starts with the line [[models]]"),
        ('target = "a"', "target is for one model"),
        (f"{MODEL}port = 1", "port is for the whole server"),
        (f"{MODEL}version = 1", "version is for the whole server"),
        ("[[models]]\nworkers = 1", "model 1: it needs a target"),
        (f'{MODEL}name = "a/b"', "name takes a string that is not empty, with no '/'"),
        ('[[models]]\ntarget = "a=org/b"', "the model's name goes in name"),
        ('[[models]]\ntarget = "m.toml"', "cannot name another"),
        ('[[models]]\ntarget = "mon été/echo"', "is in the working folder, but paths start from the file's"),
        ('port = "80"', "port takes a whole number from 0 to 65535, and this is a string"),
        ("port = true", "and this is a boolean"),
        ("port = [1]", "and this is an array"),
        ("port = 65536", "port takes a whole number from 0 to 65535, and '65536' is not that"),
        ('compat = "false"', "compat takes true or false, and this is a string"),
        ("timeout = nan", "timeout takes a number of seconds"),
        ('weights = "int3"', "weights takes one of auto, exact"),
        ("cache-memory = 4", "cache-memory takes a size such as 512MiB or 4GB, in quotes"),
        ("api-key = 123456", "api-key takes a string, in quotes, and this is a whole number."),
        ('env = ["A=b"]', 'env takes a table, as in env = { "KEY" = "VALUE" }'),
        ("env = { A = 1 }", "env.A takes a string, in quotes"),
        ('env = { "A=b" = "c" }', "a name in env is empty, or holds '='"),
        ('host = "\\u0000"', "host holds a null character"),
        ('media-root = ""', "media-root is empty"),
        (f'{CHAT}media-root = "absent"', "model 1 ('./chat'): --media-root takes a folder"),
    ],
)
def test_a_fault_in_the_file_is_refused_by_name(load, text, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        load(text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{} b.toml", "Give one settings file"),
        ("b.toml", "Cannot read 'b.toml'"),
        ("a={}", "gives a settings file a name"),
    ],
)
def test_a_fault_beside_the_file_is_refused(load, line, cause):
    with pytest.raises(HandrailError, match=cause):
        load(MODEL, line)


@pytest.mark.parametrize("command", [plan_manager, check])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            f'{CHAT}{MODEL}weights = "auto"',
            "model 2 ('./echo'): weights applies to checkpoints and accelerated code",
        ),
        (f"{MODEL}{CHAT}compat = true", "model 2 ('./chat'): compat applies to handlers and Triton models"),
        (f"{MODEL}overlap = true", "overlap needs --accelerate"),
        (f'device = "cpu"\n{MODEL}', "m.toml: device applies to checkpoints, and there is none here"),
        ('[[models]]\ntarget = "./absent"', "model 1 ('./absent'): '"),
    ],
)
def test_a_setting_that_means_nothing_for_the_model_is_refused(load, command, text, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        command(load(text)[0])


def test_a_default_reaches_only_the_models_that_it_is_for(load):
    settings, _ = load(f'compat = true\nweights = "int4"\nworkers = 2\n{MODEL}{CHAT}')
    assert [model.info.name for model in plan_manager(settings).catalog] == ["echo", "chat"]
    assert "echo will be served as a handler." in check(settings).facts


@pytest.mark.parametrize(
    ("shared", "own", "neighbour", "expected"),
    [
        ("nf4", "", CHAT, "auto"),
        ("nf4", "", MODEL + "accelerate = true", "auto"),
        ("nf4", 'weights = "int8"', CHAT, "int8"),
        ("exact", "", CHAT, "exact"),
        ("int8", "", MODEL, "int8"),
    ],
)
def test_a_quantised_default_reaches_a_pipeline_only_if_no_other_model_takes_it(
    load, site, shared, own, neighbour, expected
):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    write_files(site, {"moods/config.json": json.dumps(config)})
    settings, _ = load(f'weights = "{shared}"\n[[models]]\ntarget = "./moods"\n{own}\n{neighbour}')
    assert resolve_targets(settings)[0].found.spec.options.weights is Weights(expected)


def test_an_adapter_belongs_to_the_model_that_it_stands_under(load):
    second = f'{CHAT}name = "second"\nlora = {{ pirate = "./pirate" }}\n'
    catalog = plan_manager(load(CHAT + second)[0]).catalog
    assert [model.info.adapters for model in catalog] == [(), ("pirate",)]
    with pytest.raises(HandrailError, match="cannot be named 'pirate'"):
        plan_manager(load(f'{CHAT}lora = {{ pirate = "./pirate" }}\n{second}')[0])


def test_each_triton_model_has_the_settings_of_its_target(load, site):
    text = (
        'env.CUDA_VISIBLE_DEVICES = ""\n[[models]]\ntarget = "repository"\n{}\n[[models]]\ntarget = "gpu"\n{}'
    )
    with pytest.raises(HandrailError, match="no GPU is visible"):
        plan_manager(load(text.format("compat = true", ""))[0])
    settings, _ = load(text.format("timeout = 7", "compat = true"))
    plan_manager(settings)
    members = TritonTargets(resolve_targets(settings))
    (site / "repository/net").rename(site / "repository/later")
    assert members.settings_of("later").queue.timeout_s == 7


def test_a_member_that_no_target_names_has_the_settings_of_its_ensemble(load, site):
    steps = 'platform: "ensemble" ensemble_scheduling { step { model_name: "net" model_version: -1 } }'
    write_files(site, {"repository/chain/config.pbtxt": steps, "repository/chain/1/empty": ""})
    settings, _ = load('[[models]]\ntarget = "gpu"\n[[models]]\ntarget = "repository/chain"\ntimeout = 7')
    assert TritonTargets(resolve_targets(settings)).settings_of("net").queue.timeout_s == 7
