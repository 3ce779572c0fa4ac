from starlette.routing import Route

from handrail.core.model import Catalog


def kserve_routes(catalog: Catalog) -> list[Route]:
    return []
