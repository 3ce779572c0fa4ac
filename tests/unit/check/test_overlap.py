"""What `--overlap` refuses. In each sample, a comment marks every line that must have a finding."""

import re
import textwrap
from functools import partial

import pytest

from handrail.check.encoders import loads_encoder
from handrail.check.overlap import calls_generate, overlap_hazards
from handrail.core.specs import HandlerSpec, TritonSpec
from tests.support.servers import write_files

HEAD = "import contextlib, copy, functools, io, json, logging, os, tempfile, threading, uuid, torch\n"
LOAD = "self.model = tf.AutoModelForCausalLM.from_pretrained(path)\nself.tokenizer = tf.load(path)\n"
GENERATE = "self.model.generate(data)"


def handler(call="pass", load="", methods="", top="", decorator=""):
    load, call = (textwrap.indent(part, " " * 8) for part in (LOAD + load, call))
    body = f"    def __init__(self, path=''):\n{load}\n{textwrap.indent(methods, '    ')}\n"
    body += f"    {decorator}\n    def __call__(self, data):\n{call}\n"
    return f"{HEAD}import transformers as tf\n{top}\nclass EndpointHandler:\n{body}"


lazy = partial(handler, load="self.pipe = None\nself.ready = False")
locked = partial(handler, load="self.gate = threading.Semaphore(2)\nself.pipe = tf.pipeline()")


@pytest.fixture
def spec(tmp_path):
    def spec(source, others=None):
        write_files(tmp_path, {"handler.py": source, **(others or {})})
        return HandlerSpec(str(tmp_path / "handler.py"), "EndpointHandler")

    return spec


@pytest.fixture
def check(spec, tmp_path):
    def check(source, others=None):
        findings = overlap_hazards(spec(source, others))
        marked = [
            (name, number, kind)
            for name, text in {"handler.py": source, **(others or {})}.items()
            for number, line in enumerate(text.splitlines(), 1)
            for kind in re.findall(r"# ([\w-]+)", line)
        ]
        found = [(str(one.file.relative_to(tmp_path)), one.line, one.kind.value) for one in findings]
        assert sorted(found) == sorted(marked), findings
        assert all(one.severity.value == "error" and one.remedy for one in findings)

    return check


STATE = "self.seen = []\nself.options = {'stop': []}\nself.count = 0\nself.system = 'Be brief.'"
GLOBALS = "SEEN = {}\nTOTAL = 0\nlog = logging.getLogger()\nimport peft"


@pytest.mark.parametrize(
    "call",
    [
        "self.last = 1  # shared-state",
        "self.count += 1  # shared-state",
        "a, self.b = data  # shared-state",
        "for self.item in data: pass  # shared-state",
        "del self.options['stop']  # shared-state",
        "self.seen.append(1)  # shared-state",
        "x = self.seen.pop()  # shared-state",
        "self.tokenizer.padding_side = 'left'  # shared-state",
        "model = self.model\nmodel.generation_config.top_k = 1  # shared-state",
        "self.model.to(data['device'])  # shared-state",
        "self.model.get_input_embeddings().weight.data.copy_(data)  # shared-state",
        "setattr(self, 'a', 1)  # shared-state",
        "vars(self).update(data)  # shared-state",
        "type(self).last = 1  # shared-state",
        "EndpointHandler.last = 1  # shared-state",
        "global TOTAL\nTOTAL = 1  # shared-state",
        "SEEN[1] = 2  # shared-state",
        "globals()['a'] = 1  # shared-state",
        "os.environ['A'] = 'b'  # shared-state",
        "os.environ.update(data)  # shared-state",
        "os.chdir(data)  # shared-state",
        "with contextlib.redirect_stdout(io.StringIO()): pass  # shared-state",
        "options = self.options\noptions.update(data)  # shared-state",
        "options = data.get('parameters', self.options)\noptions['a'] = 1  # shared-state",
        "options = {**self.options}\noptions['stop'].append(1)  # shared-state",
        "seen = self.seen\nseen += [1]  # shared-state",
        "for name, stops in self.options.items():\n    stops.clear()  # shared-state",
        "self.options.setdefault(1, []).append(2)  # shared-state",
        "self.model.set_adapter(data)  # adapter-switch",
        "with self.model.disable_adapter(): pass  # adapter-switch",
        "merged = self.model.merge_and_unload()  # adapter-switch",
        "model = peft.PeftModel.from_pretrained(self.model, data)  # adapter-switch",
        "peft.set_peft_model_state_dict(model=self.model, peft_model_state_dict=data)  # adapter-switch",
        "with peft.helpers.rescale_adapter_scale(self.model, data): pass  # adapter-switch",
        "torch.nn.init.zeros_(self.model.bias)  # shared-state",
        "for layer in self.model.modules():\n    layer.merge()  # adapter-switch",
        "list(map(self.seen.append, data))  # shared-state",
        "json.dump(data, self.file)  # shared-state",
        "exec(data)  # hidden-code",
    ],
)
def test_changes_to_shared_objects(check, call):
    check(handler(call, STATE, top=GLOBALS))


@pytest.mark.parametrize(
    "call",
    [
        "text = data.pop('inputs')\ndata['a'] = 1\nlogs = []\nlogs.append(text)\nlog.info(text)",
        "options = dict(self.options)\noptions.update(data)\noptions['stop'] = []",
        "options = {**self.options, **data}\noptions.pop('stop')",
        "options = copy.deepcopy(self.options)\noptions['stop'].append(1)",
        "chat = [{'content': self.system}]\nchat.append(data)\nchat[0]['content'] += data['more']",
        "prompt = self.system\nprompt += data['inputs']",
        "inputs = self.tokenizer(data).to(self.model.device)\ninputs.pop('type')\ninputs['ids'][0] = 1",
        "self.model.eval()\ntorch.manual_seed(1)\ntorch.cuda.empty_cache()\nx = torch.add(1, 2)",
        "streamer = tf.TextStreamer(self.tokenizer)\nself.model.generate(data, streamer=streamer)",
        "model = peft.PeftModel.from_pretrained(tf.load(), self.path)\npeft.get_model_status(self.model)",
        "found = []\ndef keep(x):\n    found.append(x)\nkeep(data)",
        "n = 0\ndef step():\n    nonlocal n\n    n += 1\nstep()",
        f"with torch.no_grad(), torch.autocast('cpu'):\n    {GENERATE}",
    ],
)
def test_local_work_is_allowed(check, call):
    check(handler(call, STATE, top=GLOBALS))


@pytest.mark.parametrize(
    "source",
    [
        handler(top="def keep(x, seen=[]):\n    seen.append(x)  # shared-state", call="keep(data)"),
        handler(top="def fill(table):\n    table[1] = 2  # shared-state", call="fill(self.options)"),
        handler(top="def fill(table):\n    table[1] = 2", call="fill({})"),
        handler(top="@functools.cache\ndef table():\n    return {}", call="table()[1] = 2  # shared-state"),
        handler(
            methods="@property\ndef table(self):\n    return self.options",
            call="self.table[1] = 2  # shared-state",
        ),
        handler(
            top="def counter():\n    n = 0\n    def step():\n        nonlocal n\n"
            "        n += 1  # shared-state\n    return step",
            load="self.step = counter()",
            call="self.step()",
        ),
        handler(
            top="def kept(f):\n    def wrapper(me, data):\n        me.last = data  # shared-state\n"
            "        return f(me, data)\n    return wrapper",
            decorator="@kept",
        ),
        handler(
            methods="def _chat(self, data):\n    self.last = data  # shared-state",
            load="self.routes = {'chat': self._chat}",
            call="self.routes[data['route']](data)",
        ),
        handler(
            methods="def do_chat(self):\n    self.a = 1  # shared-state", call="getattr(self, 'do_' + data)()"
        ),
        handler(load="self.keep = lambda x: self.seen.append(x)  # shared-state", call="self.keep(data)"),
        handler(
            top="class Memory:\n    def __init__(self):\n        self.a = 0\n    def __call__(self, x):\n"
            "        self.a = x  # shared-state",
            load="self.memory = Memory()",
            call="self.memory(data)",
        ),
        handler(
            top="class Job:\n    def __init__(self, model):\n        self.model, self.parts = model, []\n"
            "    def run(self):\n        self.parts.append(1)\n        self.model.a = 1  # shared-state",
            call="Job(self.model).run()",
        ),
        handler(
            top="class Job:\n    parts = []\n    def run(self):\n"
            "        self.parts.append(1)  # shared-state",
            call="Job().run()",
        ),
        handler(methods="def load(self):\n    self.a = 1", load="self.load()", call="json.load(data)"),
        handler(load="self.keep = self.seen.append  # shared-state", call="self.keep(data)"),
        handler(load="self.sum = torch.zeros(1)", call="total = self.sum\ntotal += 1  # shared-state"),
        handler(top="def tag(to):\n    to.a = 1  # shared-state", call="tag(**{'to': self.model})"),
        handler(
            top="def timed(f):\n    @functools.wraps(f)\n    def wrapper(*args):\n"
            "        return f(*args)\n    return wrapper",
            decorator="@timed",
            call="data.pop('inputs')",
        ),
        handler(methods="def unused(self):\n    self.a = 1"),
    ],
)
def test_state_is_followed_through_functions_and_objects(check, source):
    check(source)


def test_the_models_other_files_are_followed(check):
    others = {
        "store.py": "SEEN = []\ndef keep(x):\n    SEEN.append(x)  # shared-state\ndef update(x):\n"
        "    return x",
        "src/far.py": "",
    }
    top = "import store\nfrom store import SEEN\nimport far  # hidden-code"
    call = "store.keep(store.update(data))\nstore.LAST = 1  # shared-state\nSEEN.clear()  # shared-state"
    check(handler(call, top=top), others)


@pytest.mark.parametrize(
    "source",
    [
        lazy(call="if self.pipe is None:\n    self.pipe = tf.pipeline()\n    self.pipe.model.top_k = 1"),
        lazy(
            top="import peft",
            call="if not self.pipe:\n    self.pipe = tf.load()\n    self.pipe = peft.PeftModel(self.pipe)",
        ),
        lazy(call="if not hasattr(self, 'other'):\n    self.other = tf.load()"),
        lazy(call="if self.tokenizer.pad is None:\n    self.tokenizer.pad = self.tokenizer.eos"),
        lazy(
            methods="def ensure(self):\n    if self.ready:\n        return\n    self.pipe = tf.load()\n"
            "    self.ready = True",
            call="self.ensure()",
        ),
        lazy(call="if self.pipe is None:\n    self.pipe = tf.load(data['name'])  # shared-state"),
        lazy(call="if self.pipe is None or data:\n    self.pipe = []  # shared-state"),
        lazy(call="if not self.ready:\n    self.pipe = tf.load()  # shared-state"),
        lazy(call="if self.pipe is None:\n    self.model.generate()\n    self.pipe = 1  # shared-state"),
        lazy(
            call="if self.pipe is None:\n    self.pipe = 1  # shared-state\n"
            "    self.model.a = 1  # shared-state"
        ),
        lazy(call="if self.pipe is None:\n    self.pipe = []\nself.pipe.append(data)  # shared-state"),
        lazy(
            top="class Memory:\n    def keep(self, x):\n        self.x = x  # shared-state",
            call="if self.pipe is None:\n    self.pipe = Memory()\nself.pipe.keep(data)",
        ),
    ],
)
def test_loading_on_first_use_passes_only_if_it_is_like_loading_at_the_start(check, source):
    check(source)


@pytest.mark.parametrize(
    "source",
    [
        handler(call="self.model.generate(streamer=self.streamer)  # shared-state"),
        handler(
            call="self.model.generate(stopping_criteria=tf.StoppingCriteriaList([self.stop]))  # shared-state"
        ),
        handler(call="options = {}\noptions['streamer'] = self.streamer  # shared-state"),
        handler(load="self.pipe = tf.pipeline(streamer=tf.TextStreamer())  # shared-state"),
        handler(load="self.model.generate(streamer=tf.TextStreamer())"),
        handler(
            top="class Stop(tf.StoppingCriteria):\n    def __init__(self, tokenizer):\n"
            "        self.tokenizer = tokenizer\n"
            "    def __call__(self, ids, scores):\n        self.last = ids",
            call="self.model.generate(stopping_criteria=tf.StoppingCriteriaList([Stop(self.tokenizer)]))",
        ),
    ],
)
def test_streamers_and_stopping_criteria(check, source):
    check(source)


@pytest.mark.parametrize(
    "body",
    [
        "return ids[0, -1] in self.ids",
        "self.ids.append(ids)  # shared-state",
        "self.last = 1  # shared-state",
    ],
)
def test_a_lasting_stopping_criterion_of_the_models_own_is_judged_by_its_code(check, body):
    top = "class Stop(tf.StoppingCriteria):\n    def __init__(self):\n        self.ids = [2]\n"
    top += f"    def __call__(self, ids, scores):\n        {body}"
    load = "self.stop = tf.StoppingCriteriaList([Stop()])\ntf.pipeline(stopping_criteria=self.stop)"
    check(handler("self.model.generate(stopping_criteria=self.stop)", load, top=top))


@pytest.mark.parametrize(
    "source",
    [
        locked(call=f"with self.gate:  # held-lock\n    {GENERATE}"),
        locked(call="with self.gate:  # held-lock\n    self.pipe(data)"),
        locked(
            call="with self.gate:  # held-lock\n    self.run(data)",
            methods=f"def run(self, data):\n    {GENERATE}",
        ),
        locked(
            call=f"self.gate.acquire()  # held-lock\ntry:\n    {GENERATE}\nfinally:\n    self.gate.release()"
        ),
        locked(
            methods=f"async def run(self, data):\n    async with self.gate:  # held-lock\n        {GENERATE}",
            call="self.run(data)",
        ),
        locked(
            methods="@contextlib.contextmanager\ndef alone(self):\n    with self.gate:  # held-lock\n"
            "        yield",
            call=f"with self.alone():\n    {GENERATE}",
        ),
        locked(
            top="ONE = threading.RLock()\ndef alone(f):\n    def wrapper(*args):\n"
            "        with ONE:  # held-lock\n            return f(*args)\n    return wrapper",
            decorator="@alone",
            call=GENERATE,
        ),
        locked(top="import wrapt", decorator="@wrapt.synchronized  # held-lock", call=GENERATE),
        locked(decorator="@torch.inference_mode()", call=GENERATE),
        locked(call=f"with self.gate:\n    ids = self.tokenizer(data)\n{GENERATE}"),
        locked(call=f"self.gate.acquire()\nids = self.tokenizer(data)\nself.gate.release()\n{GENERATE}"),
    ],
)
def test_locks(check, source):
    check(source)


@pytest.mark.parametrize(
    "call",
    [
        "path = '/tmp/in.mp4'  # fixed-path\nopen(path, 'wb').write(data)\nos.remove(path)",
        "open(os.path.join(self.folder, 'in.wav'), 'wb')  # fixed-path",
        "data['image'].save(f'/tmp/{data}.png')  # fixed-path",
        "import shutil\nshutil.copy2(data, 'in.mp4')  # fixed-path",
        "import cv2\nwriter = cv2.VideoWriter('out.mp4', 1)  # fixed-path",
        "import zipfile\nzipfile.ZipFile(data).extractall(self.folder)  # fixed-path",
        "import gdown\ngdown.download(data, output='in.mp4')  # fixed-path",
        "open('history', 'a')  # fixed-path",
        "import subprocess\nsubprocess.run(['ffmpeg', '-i', data, 'out.wav'])  # fixed-path",
        "path = f'{self.folder}/{uuid.uuid4()}.png'\ndata.save(path)\nos.remove(path)",
        "with tempfile.NamedTemporaryFile() as file:\n    open(file.name, 'wb')\n    file.write(data)",
        "with tempfile.TemporaryDirectory() as folder:\n    open(os.path.join(folder, 'in.wav'), 'wb')",
        "paths = []\npaths.append(tempfile.mktemp())\nfor path in paths:\n    os.remove(path)",
        "buffer = io.BytesIO()\ndata.save(buffer)\nopen('prompt.txt').read()",
    ],
)
def test_files(check, call):
    check(handler(call, "self.folder = tempfile.mkdtemp()"))


def test_code_that_cannot_be_read_is_refused(check, spec):
    check(handler(top="import broken"), {"broken.py": "x = (  # syntax"})
    check("from library import Base  # hidden-code\nclass EndpointHandler(Base): pass")
    assert overlap_hazards(spec(handler("x = " + " + ".join(["self.a"] * 2000) + "\nx.a = 1")))


def test_a_triton_model_answers_in_execute(tmp_path):
    source = "class TritonPythonModel:\n    def initialize(self, args):\n        self.a = 0\n"
    write_files(tmp_path, {"1/model.py": source + "    def execute(self, requests):\n        self.a = 1\n"})
    (finding,) = overlap_hazards(TritonSpec(str(tmp_path / "1/model.py"), str(tmp_path), "m", 1, "{}"))
    assert finding.line == 5


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (handler(call=GENERATE), True),
        (handler(call="threading.Thread(target=self.model.generate).start()"), True),
        (handler(call="self.generate(data)", methods=f"def generate(self, data):\n    {GENERATE}"), True),
        (handler(call="self.pipe(data)", load="self.pipe = tf.pipeline('text-generation')"), True),
        (handler(call="self.pipe(data)", load="self.pipe = tf.pipeline('fill-mask')"), False),
        (handler(call="self.generate(data)", methods="def generate(self, data):\n    return 1"), False),
        (handler(call="self.model(data)", load="self.model.generate()"), False),
        (handler(call="x = ("), False),
    ],
)
def test_calls_generate(spec, source, expected):
    assert calls_generate(spec(source)) is expected


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ("from sentence_transformers import CrossEncoder as Ranker\nself.ranker = Ranker(path)", True),
        ("self.pipe = tf.pipeline('sentiment-analysis', path)", True),
        ("self.model = tf.AutoModelForTokenClassification.from_pretrained(path)", True),
        ("self.model = tf.CLIPModel.from_pretrained(path)", True),
        ("self.pipe = tf.pipeline('object-detection', path)", False),
        ("self.model = tf.ResNetForImageClassification.from_pretrained(path)", False),
    ],
)
def test_loads_encoder(spec, load, expected):
    assert loads_encoder(spec(handler(load=load))) is expected


def test_calls_generate_is_false_for_a_missing_file(tmp_path):
    assert not calls_generate(HandlerSpec(str(tmp_path / "none.py"), "EndpointHandler"))
