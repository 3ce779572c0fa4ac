"""Each setting reaches the fields that it declares."""

import shutil
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from handrail.core.limits import QueueLimits, RequestLimits
from handrail.core.specs import EngineOptions, FetchPolicy, LogOptions, Weights
from handrail.settings import options
from handrail.settings.declarations import SETTINGS, SettingValues
from handrail.settings.sources import read_sources


def test_every_declared_field_exists():
    for setting in SETTINGS.values():
        for path in setting.to.split():
            attrgetter(path)(options.Settings())


def test_a_version_1_file_with_every_key_means_what_it_did(tmp_path):
    file = shutil.copy(Path(__file__).with_name("version_1.toml"), tmp_path)
    settings = read_sources([file], SettingValues()).settings()
    (target,) = settings.targets
    limits = RequestLimits(max_body_bytes=2 * 2**20, max_json_depth=11)
    assert (settings.ray, settings.adapters) == ("auto", {})
    assert (target.text, target.adapters) == ("chat=owner/chat", {"pirate": f"{tmp_path}/pirate"})
    assert settings.model == options.ModelSettings(code=options.CodeOptions(reload=True), limits=limits)
    assert target.settings == options.ModelSettings(
        EngineOptions(Weights.INT8, "cpu", 2**30, FetchPolicy(("media.example:81",), str(tmp_path))),
        environment={"COLOUR": "red", "HF_TASK": "text-generation", "HF_TRUST_REMOTE_CODE": "1"},
        aliases={"owner/base": f"{tmp_path}/base"},
        allows_adapter_changes=True,
        code=options.CodeOptions(
            f"{tmp_path}/venv",
            compat=True,
            workers=3,
            shared_tmp=True,
            reload=True,
            accelerate=True,
            overlap=True,
        ),
        queue=QueueLimits(timeout_s=14.5, max_waiting=15),
        limits=replace(
            limits,
            max_image_pixels=16,
            max_frame_pixels=16,
            max_frames=17,
            max_video_s=18,
            max_audio_s=18,
            max_media_items=19,
            max_total_tokens=20,
            max_schema_characters=21,
        ),
        scaling=options.Scaling(least=0, most=4, cpus=2, gpus=0.5),
    )
    assert settings.triton == options.TritonOptions(
        (f"{tmp_path}/repository",),
        options.ControlOptions(options.ControlMode.EXPLICIT, ("a", "b"), 12, False, False, False),
        LogOptions(True, False, False, False, True, f"{tmp_path}/triton.log"),
        finalize_s=13,
    )
    assert settings.server == options.ServerOptions(
        http=options.ListenAddress("127.0.0.3", 9000),
        grpc=options.ListenAddress("127.0.0.4", 9100),
        metrics=options.ListenAddress("127.0.0.5", 9200),
        http_header_pattern="x-http-.*",
        grpc_header_pattern="x-grpc-.*",
        drain_s=13,
        access=options.AccessOptions(
            ("first", "second"),
            options.TlsFiles(f"{tmp_path}/cert.pem", f"{tmp_path}/key.pem"),
            ("https://app.example",),
            ("api.example",),
        ),
        logs_requests=True,
    )
