"""Adding, replacing, unloading and removing models through the routes under /admin."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.changes import ADMIN_KEY, bearer, listed, put, speak, write_speaker
from tests.support.servers import has_ended, run_handrail, serve, wait_until
from tests.support.triton_repositories import answerers, readiness, request_body, write_ensemble, write_model


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    write_speaker(site / "speaker")
    (site / "server.toml").write_text(f'{ADMIN_KEY}[[keys]]\nname = "user"\nsecret = "user-secret"\n')
    return site


@pytest.fixture(scope="module")
def server(site):
    with serve(site / "server.toml", "--allow-model-changes", "--api-key=plain", "--shared-tmp") as server:
        server.client.headers.update(bearer("ops-secret"))
        yield server
        assert "Traceback" not in server.log.replace("] Traceback", "")


def put_speaker(server, name, word, gate=""):
    return put(server, name, target="./speaker", env={"WORD": word, "GATE": str(gate)})


def test_the_old_version_answers_while_the_new_one_loads_and_finishes_its_requests(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(put_speaker, server, "a", "old", tmp_path / "added")
        server.wait_for_log("loading old")
        assert (readiness(server), "a" in listed(server)) == ([200, 200], False)
        (tmp_path / "added").touch()
        assert adding.result().status_code == 201
        server.wait_for_log("Added a, for the key 'ops'")

        replacing = pool.submit(put_speaker, server, "a", "new", tmp_path / "loaded")
        server.wait_for_log("loading new")
        word, old_pid = speak(server, "a")
        assert (word, readiness(server)) == ("old", [200, 200])
        slow = pool.submit(speak, server, "a", tmp_path / "answered")
        server.wait_for_log("answering old")
        (tmp_path / "loaded").touch()
        assert (replacing.result().status_code, speak(server, "a")[0]) == (200, "new")
        (tmp_path / "answered").touch()
        assert slow.result() == ("old", old_pid)
    wait_until(lambda: has_ended(old_pid))


def test_no_request_is_lost_or_answered_by_an_earlier_version(server):
    put_speaker(server, "b", "0").raise_for_status()
    done, body = threading.Event(), {"json_input": '{"inputs": ""}'}

    def through_a_view():
        reply = server.client.post("/v2/models/b/generate", json=body).raise_for_status()
        return reply.json()["json_output"][2]

    def keep_asking(ask):
        words = [ask()]
        while not done.is_set():
            words.append(ask())
        return words

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, ask) for ask in (through_a_view, lambda: speak(server, "b")[0])]
        try:
            for word in "123":
                put_speaker(server, "b", word).raise_for_status()
                assert speak(server, "b")[0] == word
        finally:
            done.set()
        for words in (client.result() for client in clients):
            assert words == sorted(words)
            assert len(set(words)) > 2


def test_a_change_that_fails_says_why_and_changes_nothing(server, site):
    put_speaker(server, "c", "kept").raise_for_status()
    before = speak(server, "c"), listed(server)
    write_ensemble(site / "repository/half", "sound", "broken")
    write_model(site / "repository/sound")
    write_model(site / "repository/broken", "1 / 0")
    workers = len(server.workers())
    for name in ("c", "absent"):
        assert "KeyError" in put(server, name, target="./speaker").json()["error"]
    for table, cause in [
        ({"target": "./repository/half"}, "ZeroDivisionError"),
        ({"target": "./nowhere"}, "does not exist"),
        ({"target": "./repository"}, "cannot be given one name"),
        ({}, "needs a target"),
        ({"target": "./speaker", "name": "other"}, "the body another"),
        ({"target": "./speaker", "wokers": 2}, "did you mean 'workers'"),
        ({"target": "./speaker", "workers": None}, "this is null"),
        ({"target": "./speaker", "port": 1}, "for the whole server"),
        ({"target": "./speaker", "weights": "int8"}, "applies to checkpoints"),
        ({"target": "./speaker", "replicas": 2}, "needs --ray"),
    ]:
        reply = put(server, "c", **table)
        assert (reply.status_code, cause in reply.json()["error"]) == (400, True), reply.text
    assert put_speaker(server, "line%0Abreak", "").status_code == 400
    wait_until(lambda: len(server.workers()) <= workers)
    assert ((speak(server, "c"), listed(server)), readiness(server)) == (before, [200, 200])


def test_a_later_change_ends_a_load_that_hangs(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(put_speaker, server, "d", "stuck", tmp_path / "never")
        server.wait_for_log("loading stuck")
        assert put_speaker(server, "d", "free").status_code == 201
        assert (stuck.result().status_code, speak(server, "d")[0]) == (409, "free")


def test_an_unloaded_model_comes_back_and_a_removed_one_finishes_its_requests(server, tmp_path):
    put_speaker(server, "e", "last").raise_for_status()
    _, pid = speak(server, "e")
    assert (server.client.post("/admin/models/e/unload").json()["state"], has_ended(pid)) == ("idle", True)
    assert server.client.post("/admin/models/e/load").json()["state"] == "ready"
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(speak, server, "e", tmp_path / "answered")
        server.wait_for_log("answering last")
        server.client.delete("/admin/models/e").raise_for_status()
        for method, path in [
            ("POST", "/models/e"),
            ("DELETE", "/admin/models/e"),
            ("POST", "/admin/models/e/load"),
        ]:
            assert server.client.request(method, path).status_code == 404
        (tmp_path / "answered").touch()
        _, pid = slow.result()
    wait_until(lambda: has_ended(pid))
    assert readiness(server) == [200, 200]


def test_an_ensemble_brings_its_members_and_follows_them(server, site):
    write_ensemble(site / "chained/chain", "link")
    write_model(site / "chained/link", "'first'")
    write_model(site / "elsewhere", "'second'")
    assert put(server, "chain", target="chained/chain").json()["kind"] == "triton"
    assert list(answerers(server, "chain")) == ["first"]
    assert "name its members" in server.client.post("/admin/models/chain/unload").text
    server.client.delete("/admin/models/link").raise_for_status()
    assert server.client.post("/v2/models/chain/infer", json=request_body()).status_code == 404
    put(server, "link", target="./elsewhere").raise_for_status()
    assert list(answerers(server, "chain")) == ["second"]
    assert put_speaker(server, "chain", "plain now").json()["kind"] == "handler"
    assert speak(server, "chain")[0] == "plain now"


def test_only_a_named_admin_key_may_change_models(server):
    routes = [("GET", ""), ("PUT", "/x"), ("DELETE", "/x"), ("POST", "/x/load"), ("POST", "/x/unload")]
    for secret, status in [("plain", 403), ("user-secret", 403), ("wrong", 401)]:
        for method, path in routes:
            reply = server.client.request(method, f"/admin/models{path}", headers=bearer(secret), json={})
            assert reply.status_code == status, (secret, method, path)


def test_a_signal_ends_a_load_that_hangs(site, tmp_path):
    flags = ("--allow-model-changes", "--exit-timeout-secs=600")
    with serve(site / "server.toml", *flags) as server, ThreadPoolExecutor() as pool:
        server.client.headers.update(bearer("ops-secret"))
        stuck = pool.submit(put_speaker, server, "a", "stuck", tmp_path / "never")
        server.wait_for_log("loading stuck")
        server.process.terminate()
        assert (server.process.wait(60), stuck.result().status_code) == (0, 503)


def test_the_flag_needs_such_a_key_and_the_key_needs_the_flag(site):
    refused = run_handrail("serve", site / "speaker", "--port=0", "--allow-model-changes")
    assert (refused.returncode, "admin = true" in refused.stderr) == (1, True)
    with serve(site / "server.toml", site / "speaker", "--env=WORD=w") as server:
        server.client.headers.update(bearer("ops-secret"))
        reply = put_speaker(server, "x", "")
        assert (reply.status_code, "--allow-model-changes" in reply.text) == (403, True)
