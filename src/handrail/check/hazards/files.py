"""Files that two requests may both use. A written path passes only if each request makes up its own."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.program import argument, last_name, receiver_of
from handrail.check.state import find_fixed_paths, open_modes, written_path

_UNIQUE = re.compile(
    r"mk[sd]temp|mktemp|\w*Temporary(File|Directory)|uuid[14]|token_\w+|urandom|(Bytes|String)IO"
)
_CHANGING_FIRST = (
    *("os.remove", "os.unlink", "shutil.rmtree", "torchaudio.save", "scipy.io.wavfile.write"),
    *("cv2.VideoWriter", "imageio.mimsave", "imageio.mimwrite", "imageio.get_writer"),
)
_CHANGING_SECOND = (
    *("os.rename", "os.replace", "os.link", "os.symlink", "shutil.move", "shutil.copy", "shutil.copy2"),
    *("shutil.copyfile", "shutil.copytree", "shutil.unpack_archive", "gdown.download", "wget.download"),
)
_DESTINATIONS = {**dict.fromkeys(_CHANGING_FIRST, 0), **dict.fromkeys(_CHANGING_SECOND, 1)}
_MEDIA_FILE = re.compile(r"[\w./-]+\.(wav|mp[34]|flac|ogg|webm|avi|mkv|png|jpe?g|pdf|txt|json)\b")
_REMEDY = "Use tempfile.NamedTemporaryFile() or TemporaryDirectory() inside the request."


def find_shared_files(analysis: HazardAnalysis) -> Iterator[Finding]:
    program = analysis.program
    known = [replace(one, severity=Severity.ERROR, remedy=_REMEDY) for one in find_fixed_paths(analysis)]
    yield from known
    for call in (node for node in analysis.phases.answering if isinstance(node, ast.Call)):
        for path in _changed_paths(analysis, call):
            texts = [text for text, _ in analysis.values.texts(path)]
            is_told = any(f"'{text}'" in one.problem for text in texts for one in known)
            is_device = bool(texts) and all(text.startswith(("/dev/null", "/dev/std")) for text in texts)
            if not (is_told or is_device or _is_unique(analysis, path, set())):
                problem = (
                    f"Two requests may use the same file, {ast.unparse(path)}, and swap their users' data."
                )
                yield program.finding(path, Kind.FIXED_PATH, Severity.ERROR, problem, _REMEDY)


def _changed_paths(analysis: HazardAnalysis, call: ast.Call) -> list[ast.expr]:
    name, dotted = last_name(call), analysis.program.dotted(call)
    receiver = receiver_of(call)
    if dotted in _DESTINATIONS:
        path = argument(call, _DESTINATIONS[dotted], "dst", "extract_dir", "filename", "out", "output")
    elif name == "extractall":
        path = argument(call, 0, "path")
    elif dotted.startswith("subprocess.") or dotted == "os.system":
        commands = [
            *call.args[:1],
            *(value for one in call.args[:1] for value in analysis.program.assigned(one)),
        ]
        words = [word for one in commands for word in (one.elts if isinstance(one, ast.List) else [one])]
        return [
            word for word in words if any(_MEDIA_FILE.search(text) for text, _ in analysis.values.texts(word))
        ]
    elif name == "open" and "a" in open_modes(analysis, call):
        path = receiver if receiver and len(call.args) < 2 else argument(call, 0, "file")
    elif name == "unlink":
        path = receiver
    else:
        path = None if analysis.phases.named(call.func) else written_path(analysis, call)
    return [path] if path else []


def _is_unique(analysis: HazardAnalysis, node: ast.AST, seen: set[ast.AST]) -> bool:
    """Whether some part of it is made anew for this request."""
    if node in seen or node not in analysis.phases.answering:
        return False
    seen.add(node)
    if isinstance(node, ast.Call) and _UNIQUE.fullmatch(analysis.program.dotted(node).rpartition(".")[2]):
        return True
    if isinstance(node, ast.IfExp):
        return all(_is_unique(analysis, one, set(seen)) for one in (node.body, node.orelse))
    if sources := _sources(analysis, node):
        # `path = path + ".wav"` adds nothing, and None or [] is no path.
        sources = [one for one in sources if one not in seen and ast.unparse(one) not in ("None", "[]")]
        return bool(sources) and all(_is_unique(analysis, one, set(seen)) for one in sources)
    return any(_is_unique(analysis, part, seen) for part in ast.iter_child_nodes(node))


def _sources(analysis: HazardAnalysis, node: ast.AST) -> list[ast.expr]:
    """What a local variable is given, or what one of the model's functions returns."""
    program = analysis.program
    if isinstance(node, ast.Call):
        return program.returned(analysis.phases.called(node.func))
    return program.stored(node) if program.is_local(node) else []
