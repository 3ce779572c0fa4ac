from pathlib import Path

from handrail.hosting.plan import ModelPlan


def plan_triton_models(path: Path, given_name: str | None) -> list[ModelPlan]:
    return []
