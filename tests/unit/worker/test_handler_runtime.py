import json
import sys

import pytest

from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call
from handrail.core.specs import HandlerSpec
from handrail.worker.runtimes.handler.runtime import HandlerRuntime, load_handler
from tests.support.servers import write_files


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(files, file="handler.py"):
        write_files(tmp_path, files)
        return load_handler(HandlerSpec(str(tmp_path / file), "EndpointHandler", str(tmp_path)))

    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield load
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name].__spec__):
            del sys.modules[name]


def send(runtime, body=b'{"inputs": 1}', **headers):
    replies = []
    runtime.execute([Call(0, HandlerRequest(body, **headers), replies.append)])
    return replies[0].content


def test_a_nested_file_gets_the_models_folder_and_imports_in_every_way(load, tmp_path):
    handler = """
        import sys
        import at_root, beside, colorsys
        from . import beside as relative
        from ..lib.words import WORD

        class EndpointHandler:
            def __init__(self, path):
                self.path = path

            def __call__(self, data):
                hidden = not hasattr(colorsys, "rgb_to_hsv")
                return [self.path, sys.path[0], at_root.N, beside.N, relative.N, WORD, hidden]
    """
    files = {
        "at_root.py": "N = 1",
        "v1.0/beside.py": "N = 2",
        "v1.0/colorsys.py": "",
        "v1.0/main.py": handler,
    }
    runtime = load({**files, "lib/words.py": "from ..at_root import N as WORD"}, "v1.0/main.py")
    assert json.loads(send(runtime).body) == [str(tmp_path), str(tmp_path), 1, 2, 2, 1, False]


@pytest.mark.parametrize(("variable", "name"), [("", "handler.EndpointHandler"), ("custom", "custom")])
def test_the_module_is_registered_under_its_name_before_it_runs(load, monkeypatch, variable, name):
    monkeypatch.setenv("HF_MODULE_NAME", variable)
    handler = """
        import sys
        itself = sys.modules[__name__]

        class EndpointHandler:
            def __call__(self, data):
                return [type(self).__module__, itself.EndpointHandler is type(self)]
    """
    assert json.loads(send(load({"handler.py": handler})).body) == [name, True]


def test_a_handler_with_a_relative_import_can_pickle_its_own_objects(load):
    handler = """
        import pickle
        from .sibling import N

        class EndpointHandler:
            def __call__(self, data):
                return type(pickle.loads(pickle.dumps(self))) is EndpointHandler
    """
    assert send(load({"handler.py": handler, "sibling.py": "N = 1"})).body == b"true"


def test_a_sibling_can_import_the_handler_that_is_importing_it(load):
    handler = """
        import sibling
        N = 5

        class EndpointHandler:
            def __call__(self, data):
                return sibling.N
    """
    assert send(load({"handler.py": handler, "sibling.py": "from handler import N"})).body == b"5"


def test_a_type_error_in_the_constructor_is_not_taken_for_a_wrong_signature(load):
    handler = """
        class EndpointHandler:
            def __init__(self, path=None):
                if path:
                    raise TypeError("its own fault")
    """
    with pytest.raises(TypeError, match="its own fault"):
        load({"handler.py": handler})


def test_the_task_comes_from_the_environment_unless_it_is_given(monkeypatch):
    monkeypatch.setenv("HF_TASK", "audio-classification")
    body = b'{"inputs": "YWJj", "parameters": {}}'
    assert send(HandlerRuntime(lambda data: data["inputs"]), body).body == b"abc"
    assert send(HandlerRuntime(lambda data: data["inputs"], task=""), body).body == b'"YWJj"'


def test_the_default_types_apply_only_where_the_client_states_none(monkeypatch):
    monkeypatch.setenv("DEFAULT_CONTENT_TYPE", "audio/wav")
    monkeypatch.setenv("DEFAULT_ACCEPT", "application/json")
    runtime = HandlerRuntime(lambda data: data["inputs"])
    assert send(runtime, b"abc").body == send(runtime, b"abc", accept="*/*").body == b'"YWJj"'
    assert send(runtime, b"abc", accept="application/octet-stream").body == b"abc"
    assert send(runtime, b"abc", content_type="text/plain").body == b'"abc"'


def test_an_array_under_the_key_error_is_an_ordinary_result():
    import numpy as np

    answer = send(HandlerRuntime(lambda data: {"error": np.ones(2)}))
    assert (answer.body, answer.holds_error) == (b'{"error":[1.0,1.0]}', False)
