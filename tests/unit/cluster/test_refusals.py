"""Each of these ends before Ray is imported."""

import os
import re
import socket

import pytest
from click.testing import CliRunner

from handrail.app.cluster import plan_cluster_manager
from handrail.cli.commands import commands
from handrail.cli.deploy import application
from handrail.core.errors import HandrailError
from tests.support.servers import write_files
from tests.support.triton_repositories import write_model


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    files = {
        "app/handler.py": "class EndpointHandler: ...",
        "llm/config.json": '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}',
        "own.toml": '[[models]]\ntarget = "app"\ngpus = 0.5',
        "unequal.toml": '[[models]]\ntarget = "plain"\nreplicas = 2\n[[models]]\ntarget = "stateful"',
    }
    write_files(tmp_path, files)
    write_model(tmp_path / "plain")
    write_model(tmp_path / "stateful", config="sequence_batching {}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("handrail.app.serve.serve", lambda *given, **_: plan_cluster_manager(*given))
    # If a refusal is missed, the test fails here and starts no cluster.
    monkeypatch.setattr("handrail.cluster.connection._init", lambda *_, **__: pytest.fail("it was accepted"))
    monkeypatch.setattr("os.environ", dict(os.environ))


def refusal(words):
    error = CliRunner().invoke(commands, ["serve", *words.split()]).exception
    assert isinstance(error, HandrailError), error
    return error.message


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("app --replicas 2", "--replicas needs --ray."),
        ("own.toml", "--gpus needs --ray."),
        ("app --ray ray://127.0.0.1:1", "--ray takes local, auto, or"),
        ("app --ray 127.0.0.1:70000", "--ray takes"),
        *((f"app --ray local --replicas {text}", "--replicas takes") for text in ("0", "3:2", "1:", "-1:2")),
        *((f"app --ray local --cpus {text}", "--cpus takes") for text in ("-1", "nan", "1e-9")),
        ("app --ray local --gpus 1.5", "--gpus takes a whole number, or a fraction below 1"),
        ("app --ray local --reload", "--reload cannot be used on a Ray cluster"),
        *(
            (f"app --ray local {flag} {value}", f"{flag} cannot be used on a Ray cluster")
            for flag, value in (("--lazy", ""), ("--idle-unload", 60), ("--memory-budget", "1GiB"))
        ),
        ("app --ray local --allow-model-changes", "--allow-model-changes cannot be used"),
        ("llm --ray local --allow-lora-changes", "--allow-lora-changes cannot be used"),
        ("llm --ray local --device cuda", "--device cuda needs --gpus"),
        ("plain --ray local --model-control-mode=poll", "--model-control-mode=poll cannot be used"),
        ("plain --ray local --exit-on-error=false", "--exit-on-error=false cannot be used"),
        ("plain --ray local --log-file log", "--log-file cannot be used"),
        ("stateful --ray local --replicas 1:2", "'stateful' has sequence_batching"),
        ("unequal.toml --ray local", "replicas, cpus and gpus must agree"),
    ],
)
def test_what_cannot_work_is_refused_by_name(words, expected):
    assert expected in refusal(words)


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        assert refusal(f"app --ray {address}").startswith(f"No Ray cluster answers at {address}")


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"serve": "app"}, "args takes one key, serve, with a list"),
        ({"serve": ["app"], "port": 1}, "args takes one key"),
        ({"serve": ["app", "--port", 9000]}, "--port cannot be used in a Serve config"),
        ({"serve": ["plain", "--grpc-port", 9000]}, "gRPC needs `handrail serve --ray`"),
        ({"serve": ["app", "--tls-cert", "a", "--tls-key", "b"]}, "--tls-cert cannot be used"),
        ({"serve": ["app", "--reload"]}, "--reload cannot be used on a Ray cluster"),
    ],
)
def test_the_builder_refuses_what_the_proxy_cannot_do(args, expected):
    with pytest.raises(HandrailError, match=re.escape(expected)):
        application(args)
