"""The soak's models. Each is served twice: one twin is killed now and then, and the other shows leaks."""

import string
from pathlib import Path

TWINS = ("kept", "killed")
ALPHABET = string.ascii_letters + string.digits
PIECES = 4  # of a streamed answer

HANDLER = f"""
import os, pathlib, random, time

class EndpointHandler:
    def __init__(self, path):
        pathlib.Path(path, "pid").write_text(str(os.getpid()))

    def __call__(self, data):
        time.sleep(random.random() / 500)
        text = data["inputs"]
        return ({{"text": text}} for _ in range({PIECES})) if data["stream"] else {{"text": text}}
"""
TRITON_CONFIG = """
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
"""
TRITON = f"""
import os, pathlib, random, threading, time
import triton_python_backend_utils as pb_utils

def echo(request):
    time.sleep(random.random() / 500)
    return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", request.inputs()[0].as_numpy())])

def send(request):
    sender = request.get_response_sender()
    for _ in range({PIECES}):
        if not request.is_cancelled():
            sender.send(echo(request))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

class TritonPythonModel:
    def initialize(self, args):
        self.is_decoupled = args["model_name"].startswith("decoupled")
        pathlib.Path(args["model_repository"], "pid").write_text(str(os.getpid()))

    def execute(self, requests):
        if not self.is_decoupled:
            return [echo(request) for request in requests]
        for request in requests:
            threading.Thread(target=send, args=(request,), daemon=True).start()
"""


def write_models(folder: Path) -> list[str]:
    """Returns the targets. Each model but the engine's writes its process id to `pid` in its folder."""
    files = {}
    for twin in TWINS:
        files[f"handler_{twin}/handler.py"] = HANDLER
        for kind, policy in (("unary", ""), ("decoupled", "model_transaction_policy { decoupled: true }")):
            files[f"{kind}_{twin}/config.pbtxt"] = TRITON_CONFIG + policy
            files[f"{kind}_{twin}/1/model.py"] = TRITON
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    targets = sorted(map(str, folder.iterdir()))
    write_checkpoint(folder / "engine")
    return [*targets, *(f"engine_{twin}={folder / 'engine'}" for twin in TWINS)]


def write_checkpoint(folder: Path, seed: int = 0, **options: int) -> None:
    """A random Llama with a token for each character and no end token. Its chat is the bare message."""
    import tokenizers
    import torch
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: id_ for id_, one in enumerate(ALPHABET)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(ALPHABET),
        max_position_embeddings=256,
        initializer_range=0.3,
        eos_token_id=None,
        **sizes,
        **options,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
