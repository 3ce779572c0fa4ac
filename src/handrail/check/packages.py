"""The packages that a model's worker would have: the server's, and those of its requirements.txt."""

import importlib.util
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from handrail.targets.requirements import describe_requirements

# Modules whose distribution has another name; the usual one comes first.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "Crypto": "pycryptodome",
    "Bio": "biopython",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless opencv-python opencv-contrib-python opencv-contrib-python-headless",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu faiss-gpu",
    "fitz": "pymupdf",
    "jwt": "pyjwt",
    "llama_cpp": "llama-cpp-python",
    "open_clip": "open-clip-torch",
    "paddle": "paddlepaddle paddlepaddle-gpu",
    "pkg_resources": "setuptools",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "whisper": "openai-whisper",
    "yaml": "pyyaml",
}
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[.*?\])?\s*((?:[<>=!~@;(].*|--.*|\\)?)")
_BELOW_5 = re.compile(r"(===?|~=|<=?)\s*v?[0-4](?!\d)|<\s*5(\.0)*(?![.\d])|@v4\.")
_FROM_5 = re.compile(r"(===?|~=|>=?)\s*[5-9]")


@dataclass(frozen=True, slots=True)
class Packages:
    required: dict[str, str]  # by distribution, the rest of its line

    def declares(self, module: str) -> bool:
        wanted = {_normal(module), *_DISTRIBUTIONS.get(module, "").split()}
        stem = re.escape(_normal(module))
        # pyannote.audio gives pyannote, onnxruntime-gpu gives onnxruntime, and python-magic gives magic.
        kin = re.compile(rf"(py|python-)?{stem}(-.+)?|.+-{stem}")
        return any(name in wanted or kin.fullmatch(name) for name in self.required)

    @property
    def may_bring_more(self) -> bool:
        """What a requirement itself requires is known only once it is installed."""
        return not all(map(_installed_version, self.required))

    @property
    def has_transformers_4(self) -> bool:
        wanted = self.required.get("transformers", "").partition(";")[0]
        is_installed_4 = (_installed_version("transformers") or "").startswith("4.")
        return bool(_BELOW_5.search(wanted) or (is_installed_4 and not _FROM_5.search(wanted)))


def read_packages(folder: Path) -> Packages:
    required = {}
    file = folder / "requirements.txt"
    for line in describe_requirements(file) if file.exists() else ():
        if named := _REQUIREMENT.fullmatch(line):
            required[_normal(named[1])] = named[2]
        elif not line.startswith("-") or line.startswith(("-e", "--editable")):
            # A URL or a path: its last part is the best guess at what it holds.
            last = line.partition("egg=")[2] or re.sub(r"@[^/]*$", "", line.rstrip("/")).rpartition("/")[2]
            required[_normal(re.sub(r"(\.git|-\d|[&\s\[]).*", "", last)) or line] = line
    return Packages(required)


def is_installed(module: str) -> bool:
    """For a top-level name, which is found without importing anything."""
    return (
        module in sys.stdlib_module_names or module in sys.modules or bool(importlib.util.find_spec(module))
    )


def distribution_of(module: str) -> str:
    return _DISTRIBUTIONS.get(module, _normal(module) or module).split()[0]


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
