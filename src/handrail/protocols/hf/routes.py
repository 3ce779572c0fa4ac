"""Hugging Face's, SageMaker's, TGI's and TEI's routes, at the root and under `/models/NAME`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from starlette.datastructures import QueryParams
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.model import SCORING_TASKS, Cancel, Catalog, Model, ModelKind
from handrail.protocols.generation.fields import read_object
from handrail.protocols.generation.names import addressed_model, require_checkpoint, with_model_prefix
from handrail.protocols.hf import tei
from handrail.protocols.hf.handlers import CountError, ask_pipeline, call_handler
from handrail.protocols.hf.tgi import errors as tgi_errors
from handrail.protocols.hf.tgi.generate import generate, generate_stream
from handrail.protocols.hf.tgi.requests import is_text
from handrail.protocols.hf.tgi.tokenize import chat_tokenize, tokenize
from handrail.protocols.hf.tgi.vertex import predict_instances
from handrail.protocols.hf.vision_bodies import answer_question
from handrail.protocols.http import Endpoint, Json, Request, Responder, Route, deferred
from handrail.protocols.openai import answers as openai_answers
from handrail.protocols.openai.chat import answer_chat
from handrail.protocols.openai.completions import answer_completion

_Answer = Callable[[Model, Json], Awaitable[Response]]

_TGI_ANSWERS: dict[str, _Answer] = {
    "/generate": generate,
    "/generate_stream": generate_stream,
    "/tokenize": tokenize,
    "/chat_tokenize": chat_tokenize,
    "/vertex": predict_instances,
}


def hf_routes(catalog: Catalog, count_error: CountError) -> list[Route]:
    roots = ("/models/{name}", *with_model_prefix("/"))
    predict = partial(_predict, catalog, count_error)
    root = partial(predict, _answer_inputs)
    table: list[tuple[tuple[str, ...], Endpoint]] = [
        (roots, root),
        (with_model_prefix("/predict"), partial(_predict_or_classify, catalog, root)),
        (with_model_prefix("/invocations"), partial(predict, _answer_invocation)),
        *(
            (with_model_prefix(path), deferred(partial(_call_tgi, catalog, one)))
            for path, one in _TGI_ANSWERS.items()
        ),
    ]
    embed = deferred(partial(tei.embed, catalog))
    return [
        *(Route(path, endpoint, ("POST",)) for paths, endpoint in table for path in paths),
        *(Route(path, embed, ("POST",), tei.render_error) for path in with_model_prefix("/embed")),
    ]


def _predict_or_classify(
    catalog: Catalog, root: Endpoint, request: Request, responder: Responder
) -> Cancel | None:
    if request.query or addressed_model(catalog, request).info.task not in SCORING_TASKS:
        return root(request, responder)
    responder.defer(_classify, catalog, request)
    return None


async def _classify(catalog: Catalog, request: Request) -> Response:
    """`/predict` is TEI's route for a body of TEI's, and otherwise the same as `/`."""
    data: Json = {}
    with suppress(HandrailError):  # the pipeline also reads plain text and forms
        data = await read_object(request)
    model = addressed_model(catalog, request)  # after the wait, during which it may have been replaced
    if not (model.info.task in SCORING_TASKS and tei.is_predict_body(data)):
        return await ask_pipeline(model, request)
    try:
        return await tei.predict(model, data)
    except HandrailError as error:
        return tei.render_error(error)


def _predict(
    catalog: Catalog, count_error: CountError, answer: _Answer, request: Request, responder: Responder
) -> Cancel | None:
    model = addressed_model(catalog, request)
    if model.info.kind is ModelKind.HANDLER:
        return call_handler(model, request, responder, count_error)
    responder.defer(_call_checkpoint, require_checkpoint(model), answer, request)
    return None


async def _call_checkpoint(model: Model, answer: _Answer, request: Request) -> Response:
    return await answer(model, await _read_body(request))


async def _call_tgi(catalog: Catalog, answer: _Answer, request: Request) -> Response:
    model = require_checkpoint(addressed_model(catalog, request))
    try:
        return await answer(model, await _read_body(request))
    except HandrailError as error:
        return tgi_errors.render_error(error)


async def _read_body(request: Request) -> Json:
    if QueryParams(request.query):
        raise HandrailError("The engine reads options from 'parameters' in the body, not from the URL.")
    data = await read_object(request)
    # These speak to the proxy in front of a hosted endpoint. Here a request waits for its model anyway.
    if isinstance(options := data.get("options"), dict) and options.keys() <= {"wait_for_model", "use_cache"}:
        del data["options"]
    return data


async def _answer_inputs(model: Model, data: Json) -> Response:
    if not is_text(data.get("inputs")):
        return await answer_question(model, data)
    answer = generate_stream if data.get("stream") is True else generate
    try:
        return await answer(model, data, at_root=True)
    except HandrailError as error:
        return tgi_errors.render_error(error)


async def _answer_invocation(model: Model, data: Json) -> Response:
    if "messages" not in data and "prompt" not in data:
        return await _answer_inputs(model, data)
    try:
        return await (answer_chat if "messages" in data else answer_completion)([model], data)
    except HandrailError as error:
        return openai_answers.render_error(error)
