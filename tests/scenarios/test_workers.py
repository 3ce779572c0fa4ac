"""`--workers`: copies of a handler, and the /tmp that each of them sees."""

import base64
import hashlib
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from handrail.supervisor import temporary
from tests.support.clips import make_clip
from tests.support.servers import HANDRAIL, serve, wait_until, write_files

# As video handlers do, it saves the clip under one fixed name. Between writing and reading, it waits until
# every copy has written, so that a shared file is sure to be noticed.
HANDLER = """
    import base64, hashlib, os, pathlib, time

    class EndpointHandler:
        def __init__(self, path):
            self.arrivals = pathlib.Path(path, "arrivals")

        def __call__(self, data):
            if data["inputs"] == "exit":
                os._exit(1)
            if "read" in data:
                return pathlib.Path(data["read"]).read_text()
            file = pathlib.Path(os.environ["FIXED_FILE"])
            file.write_bytes(base64.b64decode(data["inputs"]))
            with self.arrivals.open("ab") as arrivals:
                arrivals.write(b".")
                arrivals.flush()
                awaited = arrivals.tell() + -arrivals.tell() % data["copies"]
            while self.arrivals.stat().st_size < awaited:
                time.sleep(0.01)
            return {"digest": hashlib.sha256(file.read_bytes()).hexdigest(), "process": os.getpid()}
"""


def runs(*command):
    return (
        shutil.which(command[0]) and subprocess.run(command, capture_output=True, check=False).returncode == 0
    )


needs_namespaces = pytest.mark.skipif(not runs("unshare", "-Urm", "true"), reason="no user namespaces here")


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def folder(scratch, monkeypatch):
    fixed_file = Path(f"/tmp/clip-{uuid.uuid4().hex}.mp4")
    monkeypatch.setenv("FIXED_FILE", str(fixed_file))
    yield write_files(scratch / "model", {"handler.py": HANDLER})
    fixed_file.unlink(missing_ok=True)


def ask_about_eight_clips(server, copies, paths=("/",)):
    """How many answers were about the right clip, and how many processes gave them."""
    clips = [make_clip(frames) for frames in range(1, 9)]

    def ask(index):
        body = {"inputs": base64.b64encode(clips[index]).decode(), "copies": copies}
        return server.client.post(paths[index % len(paths)], json=body).raise_for_status().json()

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(8)))
    pairs = zip(answers, clips, strict=True)
    right = sum(answer["digest"] == hashlib.sha256(clip).hexdigest() for answer, clip in pairs)
    return right, len({answer["process"] for answer in answers})


@pytest.mark.parametrize("copies", [1, pytest.param(2, marks=needs_namespaces)])
def test_concurrent_requests_each_get_their_own_answer(folder, copies):
    with serve(folder, "--workers", copies) as server:
        assert ask_about_eight_clips(server, copies) == (8, copies)


@needs_namespaces
def test_that_needs_no_privilege(folder):
    with serve(folder, "--workers", 2, under=["unshare", "--map-user=1234", "--map-group=1234"]) as server:
        assert ask_about_eight_clips(server, 2) == (8, 2)


@needs_namespaces
def test_a_scratch_folder_that_a_variable_names_is_private_or_else_read_only(folder, scratch):
    (scratch / "work").mkdir()
    variables = {"WORK": str(scratch / "work"), "FIXED_FILE": str(scratch / "work/clip")}
    with serve(folder, "--workers", 2, env=variables) as server:
        assert ask_about_eight_clips(server, 2) == (8, 2)
    (scratch / "work/clip").touch()
    for under in ([], ["unshare", "--map-user=1234", "--map-group=1234"]):
        with serve(folder, "--workers", 2, env=variables | {"ROOT": str(scratch)}, under=under) as server:
            assert "Read-only file system" in server.client.post("/", json={"inputs": ""}).text


def test_with_a_shared_tmp_they_do_not(folder):
    with serve(folder, "--workers", 2, "--shared-tmp") as server:
        assert ask_about_eight_clips(server, 2)[0] < 8


@needs_namespaces
def test_one_handler_under_two_names_is_two_copies(folder):
    with serve(f"a={folder}", f"b={folder}") as server:
        assert ask_about_eight_clips(server, 2, ("/models/a", "/models/b")) == (8, 2)


@needs_namespaces
def test_models_and_caches_under_tmp_stay_visible_and_survive(folder, scratch):
    names = ["aliased/file", "cache/file", "blobs/file", "named file", "other/file"]
    write_files(scratch, {name: name for name in names})
    (folder / "link").symlink_to("../blobs/file")
    flags = ["--alias", f"a/b={scratch / 'aliased'}", "--env", f"MODEL_ID={scratch / 'named file'}"]
    with serve(folder, "--workers", 2, *flags, env={"HF_HOME": str(scratch / "cache")}) as server:
        paths = [scratch / name for name in names]
        paths[2] = folder / "link"
        answers = [server.client.post("/", json={"inputs": "", "read": str(path)}) for path in paths]
        assert [answer.json() for answer in answers[:-1]] == names[:-1]
        assert "No such file" in answers[-1].text
        private = [worker.cmdline()[-1].split('"')[1] for worker in server.workers()]
        assert all(Path(path).is_dir() for path in private)
        server.process.send_signal(signal.SIGHUP)
        server.process.wait(60)
    assert not any(Path(path).exists() for path in private)
    assert [(scratch / name).read_text() for name in names] == names


@needs_namespaces
def test_the_other_copy_serves_while_one_fails_to_restart(folder):
    with serve(folder, "--workers", 2) as server:
        (folder / "handler.py").write_text("raise RuntimeError('broken')")
        assert server.client.post("/", json={"inputs": "exit"}).status_code == 500
        wait_until(lambda: "next try" in server.log)
        assert server.client.get("/health").status_code == 200
        assert ask_about_eight_clips(server, 1) == (8, 1)


@needs_namespaces
def test_copies_are_refused_where_tmp_cannot_be_private(folder):
    # This limit holds only inside the new namespace.
    forbid = 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"'
    command = [
        "unshare",
        "-Ur",
        "sh",
        "-c",
        forbid,
        "sh",
        HANDRAIL,
        "serve",
        folder,
        "--workers=2",
        "--port=0",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 1
    assert "private /tmp, and this system gives no mount namespace" in result.stderr
    assert "--shared-tmp" in result.stderr


def test_a_cache_whose_root_is_tmp_itself_is_kept(scratch, monkeypatch):
    monkeypatch.setattr(temporary, "TMP", scratch)
    assert temporary.paths_to_keep([], sys.executable, {"HF_HOME": str(scratch)}) == {
        f"{scratch}/hub": "shared"
    }
