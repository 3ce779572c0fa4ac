"""Whether a model's code loads an encoder, which `--accelerate` may run on a CPU's kernels."""

import ast
import re

from handrail.check.analysis import ModelCode
from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.program import argument
from handrail.core.specs import HandlerSpec, TritonSpec

_FAMILIES = r"Auto|Bert|DistilBert|(XLM)?Roberta|ModernBert|MPNet|ViT|Dinov2|(CLIP|Siglip)(Text|Vision)?"
_HEADS = r"(Sequence|Token|Image)Classification|QuestionAnswering|MaskedLM"
_LOADERS = re.compile(
    r"sentence_transformers\.([\w.]+\.)?(SentenceTransformer|CrossEncoder)"
    rf"|transformers\.({_FAMILIES})(Model|(Model)?For({_HEADS}))\.from_pretrained"
)
_TASKS = re.compile(
    r"(text|token|image|zero-shot|zero-shot-image)-classification|(image-)?feature-extraction"
    r"|fill-mask|ner|sentiment-analysis"
)


def loads_encoder(spec: HandlerSpec | TritonSpec) -> bool:
    """False for code that cannot be read."""
    try:
        analysis = HazardAnalysis(ModelCode.of(spec))
        return any(_is_loader(analysis, call) for call in analysis.program.nodes(ast.Call))
    except Exception:  # this is only for a hint, which must never keep a server from starting
        return False


def _is_loader(analysis: HazardAnalysis, call: ast.Call) -> bool:
    name = analysis.program.dotted(call)
    if name.startswith("transformers.") and name.endswith(".pipeline"):
        return any(_TASKS.fullmatch(task) for task, _ in analysis.values.texts(argument(call, 0, "task")))
    return bool(_LOADERS.fullmatch(name))
