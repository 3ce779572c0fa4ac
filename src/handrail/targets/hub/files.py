"""Which of a Hub repository's files a model needs, going by their names."""

import posixpath
import re

from handrail.targets.weight_files import WEIGHTS_NAMES

_CODE_FILES = {"handler.py", "pipeline.py"}
_SETTINGS_SUFFIXES = (".codes", ".jinja", ".json", ".model", ".py", ".spm", ".tiktoken", ".txt", "README.md")
# The folders of extra chat templates and of sentence-transformers' modules, such as 1_Pooling.
_CHECKPOINT_FOLDERS = re.compile(r"(additional_chat_templates|\d+_\w+)/")
_SHARD = re.compile(r"-\d+-of-\d+(?=\.bin$)")
# Without one of these a model would fail to load or, worse, answer by transformers' defaults.
_ESSENTIAL = re.compile(
    r"(^|/)((adapter_|generation_|sentence_bert_|\w*processor_|tokenizer_)?config"
    r"|config_sentence_transformers|modules|tokenizer|special_tokens_map|added_tokens)\.json$"
    r"|chat_template|\.(codes|model|spm|tiktoken)$"
)
_PLAIN_VOCABULARY = {"vocab.json", "vocab.txt", "merges.txt"}  # a tokenizer.json holds these too
_DESCRIPTIONS = {".gitattributes", "README.md"}


def holds_code(files: list[str]) -> bool:
    return any(file in _CODE_FILES or file.endswith("config.pbtxt") for file in files)


def files_to_fetch(files: list[str], *, whole: bool = False) -> list[str]:
    """Code may read any file of its own; a checkpoint often carries exports that are of no use here."""
    if whole or holds_code(files):
        return files
    own, weights = _checkpoint_files(files), _chosen_weights(files)
    return [
        file
        for file in own
        if file.endswith(_SETTINGS_SUFFIXES)
        or (file.endswith(".safetensors") and posixpath.basename(file).startswith(tuple(WEIGHTS_NAMES)))
        or file in weights
        or f"{_SHARD.sub('', file)}.index.json" in weights
    ]


def essential_files(files: list[str], *, whole: bool = False) -> list[str]:
    """Fewer than are fetched, as transformers may have filled the cache. An index stands for its shards."""
    if whole or holds_code(files):
        return [file for file in files if file not in _DESCRIPTIONS]
    own = _checkpoint_files(files)
    vocabularies = [
        posixpath.join(folder, name)
        for folder, name in map(posixpath.split, own)
        if name in _PLAIN_VOCABULARY and posixpath.join(folder, "tokenizer.json") not in own
    ]
    return [*filter(_ESSENTIAL.search, own), *vocabularies, *sorted(_chosen_weights(files))]


def _checkpoint_files(files: list[str]) -> list[str]:
    return [file for file in files if "/" not in file or _CHECKPOINT_FOLDERS.match(file)]


def _chosen_weights(files: list[str]) -> set[str]:
    """In each folder, the file or index that would be loaded."""
    own, chosen = set(_checkpoint_files(files)), set()
    for folder in {posixpath.dirname(file) for file in own}:
        for names in WEIGHTS_NAMES.values():
            chosen.update([path for name in names if (path := posixpath.join(folder, name)) in own][:1])
    return chosen
