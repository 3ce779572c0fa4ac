import re
from pathlib import Path

from tests.support.servers import serve, write_files

PAGE = Path(__file__).parents[2] / "docs/triton.md"


def test_the_manuals_example_gives_the_answer_it_shows(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)\n```", PAGE.read_text(), re.DOTALL))
    write_files(tmp_path, {"double/config.pbtxt": blocks["protobuf"], "double/1/model.py": blocks["python"]})
    path, body = re.search(r"(/v2/\S+).*-d '(.*)'", blocks["sh"], re.DOTALL).groups()
    with serve(tmp_path) as server:
        assert server.client.post(path, content=body).text == blocks["json"]
