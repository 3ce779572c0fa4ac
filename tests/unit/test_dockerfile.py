"""The command that SageMaker's `docker run IMAGE serve` comes to."""

import json
import re
import subprocess
from pathlib import Path

from tests.support.servers import write_files

DOCKERFILE = Path(__file__).resolve().parents[2] / "Dockerfile"


def test_sagemaker_gets_its_port_and_its_model_folder(tmp_path):
    stage = DOCKERFILE.read_text().replace("\\\n", "").partition(" AS sagemaker\n")[2]
    models = tmp_path / "model"
    entry = json.loads(
        re.search("^ENTRYPOINT (.*)", stage, re.MULTILINE)[1].replace("/opt/ml/model", str(models))
    )
    write_files(tmp_path, {"handrail": '#!/bin/sh\necho "$* $HF_MODEL_DIR"'})
    (tmp_path / "handrail").chmod(0o755)

    def run(**variables):
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", **variables}
        return subprocess.check_output([*entry, "serve"], env=env, text=True, timeout=60).strip()

    models.mkdir()
    assert run() == "serve --host 0.0.0.0 --port 8080"
    write_files(models, {"handler.py": ""})
    assert run(SAGEMAKER_BIND_TO_PORT="9000") == f"serve --host 0.0.0.0 --port 9000 {models}"
    assert run(HF_MODEL_DIR="/mine").endswith(" /mine")
