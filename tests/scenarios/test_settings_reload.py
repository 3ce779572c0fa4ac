"""Editing the settings file of a server that runs under `--reload`."""

import shutil

import pytest

from tests.support.changes import ADMIN_KEY, bearer, listed, put, speak, write_speaker
from tests.support.checkpoints import save_adapter, tiny_llama
from tests.support.servers import serve, wait_until
from tests.support.tokenizers import make_tokenizer
from tests.support.triton_repositories import answerers, write_ensemble, write_model


def speaker(name, word):
    return f'[[models]]\nname = "{name}"\ntarget = "./speaker"\nenv.WORD = "{word}"\n'


def save(server, file, text, outcome="Applied"):
    """By rename, as most editors do. Returns what the server logged."""
    start = len(server.log)
    file.with_suffix(".tmp").write_bytes(text.encode())
    file.with_suffix(".tmp").replace(file)
    wait_until(lambda: outcome in server.log[start:], 120)
    return server.log[start:]


def test_models_and_keys_follow_the_file_and_a_broken_one_changes_nothing(tmp_path):
    write_speaker(tmp_path / "speaker")
    write_ensemble(tmp_path / "chain", "link")
    write_model(tmp_path / "elsewhere/net", "os.environ['WORD']")
    triton = (
        '[[models]]\ntarget = "chain"\n[[models]]\nname = "link"\ntarget = "elsewhere/net"\nenv.WORD = "t"\n'
    )
    (secret := tmp_path / "secret").write_text("first")
    key = '[[keys]]\nname = "user"\nsecret-file = "secret"\n'
    (file := tmp_path / "server.toml").write_text(
        ADMIN_KEY + speaker("a", 1) + speaker("b", 1) + speaker("c", 1)
    )
    with serve(file, "--reload", "--shared-tmp") as server:
        server.client.headers.update(bearer("ops-secret"))
        steady = speak(server, "a")
        text = f"access-log = true\n{key}{speaker('b', 2)}{speaker('a', 1)}{triton}"
        assert "a change of access-log takes a restart" in save(
            server, file, "\ufeff" + text.replace("\n", "\r\n")
        )
        assert server.client.get("/info").status_code == 401
        server.client.headers.update(bearer("first"))
        assert (speak(server, "a"), speak(server, "b")[0], [*answerers(server, "chain")]) == (
            steady,
            "2",
            ["t"],
        )
        assert server.client.post("/models/c").status_code == 404

        for broken, cause in [
            (text[:-3], "not valid TOML"),
            ("", "is empty"),
            (speaker("a", 3), "open to all"),
        ]:
            assert cause in save(server, file, broken, "Nothing has changed")
        log = save(server, file, text.replace('env.WORD = "2"', "").replace('"t"', '"u"'))
        assert "The old version of 'b' goes on serving" in log
        assert "but for b" in log
        assert (speak(server, "a"), speak(server, "b")[0], [*answerers(server, "chain")]) == (
            steady,
            "2",
            ["u"],
        )

        secret.write_text("second")
        wait_until(lambda: server.client.get("/info").status_code == 401)
        assert server.client.get("/info", headers=bearer("second")).status_code == 200


@pytest.fixture
def checkpoint(tmp_path):
    base = tiny_llama(vocab_size=512)
    base.save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    for seed, name in enumerate("xyz"):
        save_adapter(base, tmp_path / name, seed)
    (shutil.copytree(tmp_path / "x", tmp_path / "bad") / "adapter_model.safetensors").write_text("cut")
    return f'allow-lora-changes = true\n{ADMIN_KEY}[[models]]\ntarget = "base"\n'


def test_adapters_follow_the_file_in_one_worker_and_outlive_replacement_and_unload(tmp_path, checkpoint):
    def answer(name):
        body = {"model": name, "prompt": "a b c", "max_tokens": 8, "temperature": 0}
        reply = server.client.post("/v1/completions", json=body)
        return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code

    (file := tmp_path / "server.toml").write_text(checkpoint + 'lora = { one = "x", two = "y" }')
    with serve(file, "--reload", "--allow-model-changes") as server:
        server.client.headers.update(bearer("ops-secret"))
        x, y, workers = answer("one"), answer("two"), server.workers()
        assert len({x, y, answer("base")}) == 3
        for name, folder in [("extra", "x"), ("lost", "z")]:
            body = {"lora_name": name, "lora_path": str(tmp_path / folder)}
            server.client.post("/v1/load_lora_adapter", json=body).raise_for_status()

        assert "but for base" in save(
            server, file, checkpoint + 'lora = { one = "y", new = "x", bad = "bad" }'
        )
        assert list(map(answer, ["one", "two", "new"])) == [x, y, 404]
        save(server, file, checkpoint + 'lora = { one = "y" }')
        assert (list(map(answer, ["one", "two", "extra"])), server.workers()) == ([y, 404, x], workers)

        assert "is an adapter of 'base'" in put(server, "extra", target="base").text
        taken = put(server, "second", target="base", lora={"extra": "y"})
        assert (taken.status_code, "cannot be named 'extra'" in taken.text) == (400, True)
        shutil.rmtree(tmp_path / "z")
        put(server, "base", target="base", lora={"own": "y"}).raise_for_status()
        assert listed(server)["base"]["adapters"] == ["extra", "lost", "own"]
        assert list(map(answer, ["one", "extra", "lost", "own"])) == [404, x, 503, y]

        assert server.client.post("/admin/models/base/unload").json()["state"] == "idle"
        server.client.post("/v1/unload_lora_adapter", json={"lora_name": "own"}).raise_for_status()
        names = [model["id"] for model in server.client.get("/v1/models").json()["data"]]
        assert (names, server.workers()) == (["base", "extra", "lost"], [])
        assert list(map(answer, ["extra", "lost", "own"])) == [x, 503, 404]
