import re
import subprocess
import sys
from pathlib import Path

from tests.support.servers import write_files

PAGE = Path(__file__).parents[3] / "docs/triton-models.md"


def test_the_manuals_tests_pass_in_plain_pytest(tmp_path):
    model, tests = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    write_files(tmp_path, {"model.py": model, "test_model.py": tests})
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
