"""The tasks that transformers 5 dropped. Each expected value is what transformers 4.57's pipeline gave."""

import pytest
from huggingface_hub import InferenceClient

from tests.support.servers import serve

STORY = (
    "The lighthouse at Kvalsøya was built in 1874 by Ingeborg Thorsdottir, a stonemason from Tromsø. "
    "It burned whale oil until 1911, when it changed to acetylene. The last keeper, Anselm Brøndby, left in "
    "1968. Today the tower houses a museum of navigation, which opens from May to September."
)
MODELS = """
[[models]]
name = "reader"
target = "distilbert/distilbert-base-cased-distilled-squad"
[[models]]
name = "summarizer"
target = "google-t5/t5-small"
task = "summarization"
[[models]]
name = "translator"
target = "google-t5/t5-small"
task = "translation_en_to_fr"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (settings := tmp_path_factory.mktemp("tasks") / "models.toml").write_text(MODELS)
    with serve(settings) as running:
        yield running


@pytest.mark.parametrize(
    ("question", "context", "options", "expected"),
    [
        ("Who built the lighthouse?", STORY, {}, [(48, 68, 0.967794)]),
        ("Who was the last keeper?", STORY, {"top_k": 2}, [(175, 189, 0.993076), (175, 190, 0.003129)]),
        ("Who was the last keeper?", STORY, {"align_to_words": False}, [(175, 189, 0.992677)]),
        (
            "When does the museum open?",
            STORY,
            {"top_k": 3, "max_seq_len": 40, "doc_stride": 12},
            [(40, 44, 0.963774), (199, 203, 0.775596), (122, 126, 0.514782)],
        ),
        (
            "What is the price of gold?",
            STORY,
            {"top_k": 2, "handle_impossible_answer": True, "max_answer_len": 1},
            [(0, 0, 0.010515), (147, 156, 0.005951)],
        ),
    ],
    ids=["best", "top_k", "tokens", "windows", "impossible"],
)
def test_question_answering(server, question, context, options, expected):
    found = InferenceClient(f"{server.url}/models/reader").question_answering(question, context, **options)
    answers = found if "top_k" in options else [found]
    assert [(one.start, one.end, one.score) for one in answers] == [
        pytest.approx(one, abs=2e-3) for one in expected
    ]
    assert all(one.answer == context[one.start : one.end] for one in answers)


def test_questions_come_in_lists_and_are_cut_only_when_asked(server):
    def ask(inputs, **parameters):
        body = {"inputs": inputs, "parameters": parameters}
        return [one["answer"] for one in server.client.post("/models/reader", json=body).json()]

    questions = ["Who built it?", "When did the last keeper leave?"]
    assert ask({"question": questions, "context": STORY}) == ["Ingeborg Thorsdottir", "1968"]
    assert ask([{"question": questions[1], "context": STORY}]) == ["1968"]
    longer = {"question": [questions[0] + " When?" * 200], "context": STORY}
    assert ask(longer, max_question_len=4) == ["Ingeborg Thorsdottir"]
    body = {"inputs": {"question": questions, "context": STORY}, "max_question_len": 4}
    assert server.client.post("/models/reader", json=body).headers["x-truncated-inputs"] == "1"


def test_summarization(server):
    client = InferenceClient(f"{server.url}/models/summarizer")
    assert client.summarization(STORY).summary_text == (
        "the lighthouse at Kvalsya was built in 1874 by a stonemason from Troms . it burned whale oil "
        "until 1911, when it changed to acetylene . today the tower houses a museum of navigation ."
    )
    short = client.summarization(STORY, generate_parameters={"max_new_tokens": 12, "num_beams": 1})
    assert short.summary_text == "lighthouse at Kvalsya was built in"
    cold = {"max_new_tokens": 12, "num_beams": 1, "do_sample": True, "temperature": 0}
    assert client.summarization(STORY, generate_parameters=cold) == short


def test_translation(server):
    url, text = f"{server.url}/models/translator", "The house is small."
    german = InferenceClient(url).translation(text, src_lang="en", tgt_lang="de")
    assert german.translation_text == "Das Haus ist klein."
    assert server.client.post(url, json={"inputs": [text, "Where is the station, please?"]}).json() == [
        {"translation_text": "La maison est petite."},
        {"translation_text": "Où est la gare, veuillez-vous ?"},
    ]
    cut = {"truncate_prompt_tokens": 11, "truncation_direction": "left"}  # 5 of the prefix, and the end
    assert server.client.post(url, json={"inputs": [f"{STORY} {text}", " "], **cut}).json() == [
        {"translation_text": "La maison est petite."},
        {"translation_text": ""},
    ]


@pytest.mark.parametrize(
    ("name", "inputs", "parameters", "message"),
    [
        ("reader", "Who?", {}, "'question' and 'context'"),
        ("reader", {"question": "Who?", "context": " "}, {}, "context is empty"),
        ("reader", {"question": ["Who?"], "context": ["a", "b"]}, {}, "1 questions for 2 contexts"),
        ("reader", {"question": "Who? " * 200, "context": STORY}, {}, "leaves 0 of a window's 384"),
        ("reader", {"question": "Who?", "context": STORY}, {"max_seq_len": 600}, "at most 512"),
        ("reader", {"question": "Who?", "context": STORY * 40}, {"doc_stride": 378}, "the limit is 2048"),
        ("summarizer", STORY * 9, {}, "at most 512; set the parameter 'truncate'"),
        ("summarizer", "Hi", {"num_beams": 16, "max_length": 8192}, "the limit is 32,772"),
        ("translator", "Hi", {"truncate_prompt_tokens": 6}, "leaves no text"),
        ("translator", "Hi", {"tgt_lang": "es"}, "only 'en' to 'fr', 'en' to 'de', 'en' to 'ro'"),
    ],
    ids=range(10),
)
def test_what_cannot_be_honoured_is_refused(server, name, inputs, parameters, message):
    response = server.client.post(f"/models/{name}", json={"inputs": inputs, "parameters": parameters})
    assert response.is_client_error
    assert message in response.json()["error"]
