"""How the code treats a request: errors that it answers as successes, and URLs that it fetches."""

import ast
import re
from collections.abc import Iterator

from handrail.check.analysis import CodeAnalysis
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.program import argument, last_name

_FETCHING = re.compile(
    r"(requests|httpx)(\.\w+)?\.(get|post|head)|urllib\.request\.(urlopen|urlretrieve)"
    r"|(transformers|diffusers)\..*load_(image|video)"
)
_FIXED_HOST = re.compile(r"https?://[^/\s]+/")
_HOST_CHECKS = {"hostname", "netloc", "ip_address"}


def find_returned_errors(analysis: CodeAnalysis) -> Iterator[Finding]:
    program, functions = analysis.program, analysis.flow.functions
    for function in functions:
        returns = [node for node in program.nodes(ast.Return, [function]) if _holds_error(analysis, node)]
        if returns:
            others = ", ".join(str(node.lineno) for node in returns[1:])
            problem = "An error is returned as a value, so the client gets status 200"
            problem += f" (also on line{'s' * (len(returns) > 2)} {others})." if others else "."
            remedy = "Raise it instead: the client then gets status 400 and the same text."
            yield program.finding(returns[0], Kind.RETURNED_ERROR, Severity.WARNING, problem, remedy)
    for handler in program.nodes(ast.ExceptHandler, functions):
        for call in ast.walk(handler):
            is_response = isinstance(call, ast.Call) and last_name(call) == "InferenceResponse"
            if isinstance(call, ast.Call) and is_response and not argument(call, 1, "error"):
                problem = "An exception is answered with an ordinary response, so the client sees success."
                remedy = "Pass error=pb_utils.TritonError(...)."
                yield program.finding(call, Kind.RETURNED_ERROR, Severity.WARNING, problem, remedy)


def _holds_error(analysis: CodeAnalysis, statement: ast.Return) -> bool:
    result = statement.value
    items = result.elts if isinstance(result, ast.List | ast.Tuple) else [result] if result else []
    errors = [entry for item in items for entry in analysis.values.entries(item, "error")]
    return any(not isinstance(error, ast.Constant) or error.value for error in errors)


def find_client_urls(analysis: CodeAnalysis) -> Iterator[Finding]:
    program, flow = analysis.program, analysis.flow
    if _checks_hosts(analysis):
        return
    for call in program.nodes(ast.Call, flow.functions):
        names = [program.dotted(call)]
        if isinstance(call.func, ast.Attribute):  # a method of a session
            names += [
                f"{program.dotted(maker)}.{call.func.attr}" for maker in program.assigned(call.func.value)
            ]
        url = argument(call, 0, "url", "image") if any(map(_FETCHING.fullmatch, names)) else None
        if url and flow.carries_request(url) and not _has_fixed_host(analysis, url):
            problem = "This fetches any URL that a client sends, private addresses included."
            remedy = (
                "Check the host against a list, or take the data in the request; no flag guards this call."
            )
            yield program.finding(call, Kind.CLIENT_URL, Severity.WARNING, problem, remedy)


def _checks_hosts(analysis: CodeAnalysis) -> bool:
    nodes = analysis.program.nodes(ast.expr, analysis.flow.functions)
    prefixes = [node.args[0] for node in nodes if isinstance(node, ast.Call) and _tests_prefix(node)]
    texts = (text for prefix in prefixes for text, _ in analysis.values.texts(prefix))
    return bool(_HOST_CHECKS.intersection(map(last_name, nodes))) or any(map(_FIXED_HOST.match, texts))


def _tests_prefix(call: ast.Call) -> bool:
    return last_name(call) == "startswith" and bool(call.args)


def _has_fixed_host(analysis: CodeAnalysis, url: ast.expr) -> bool:
    """The client supplies only what follows a host, or a setting, that the code puts first."""
    for start in analysis.program.assigned(url) or [url]:
        whole = start
        while isinstance(start, ast.BinOp | ast.JoinedStr) and (parts := list(ast.iter_child_nodes(start))):
            start = parts[0]  # type: ignore[assignment]
        is_scheme = isinstance(start, ast.Constant) and not _FIXED_HOST.match(str(start.value))
        if start is whole or is_scheme or analysis.flow.carries_request(start):
            return False
    return True
