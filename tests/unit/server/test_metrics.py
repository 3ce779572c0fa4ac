import math

from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from handrail.core.model import Activity, Catalog
from handrail.core.statistics import Duration, FailureReason
from handrail.core.upstream import ChangeSeries, MetricKind, Series
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from tests.unit.protocols.invented import InventedModel, InventedRepository, client_of, signature


def scrape(repository):
    with client_of(repository) as client:
        return client.get("/metrics").text


def changed(*changes):
    repository = InventedRepository()
    for series, amount in changes:
        repository.custom_metrics.change(ChangeSeries(series, amount))
    return scrape(repository)


def test_counters_have_tritons_names_and_units():
    model = InventedModel(signature(), version=3)
    model.statistics.success = Duration(2, 5_000_000_000)
    model.statistics.failures[FailureReason.REJECTED] = 4
    model.activity = Activity(running=1, waiting=6)
    lines = scrape(InventedRepository(model, InventedModel(signature(), name="other"))).splitlines()
    assert lines.count("# TYPE nv_inference_request_success counter") == 1
    assert {
        'nv_inference_request_success{model="net",version="3"} 2',
        'nv_inference_request_duration_us{model="net",version="3"} 5000000',
        'nv_inference_request_failure{model="net",reason="REJECTED",version="3"} 4',
        'nv_inference_request_failure{model="net",reason="CANCELED",version="3"} 0',
        'nv_inference_pending_request_count{model="net",version="3"} 6',
    } <= set(lines)


def test_a_custom_family_is_written_in_one_piece_under_its_own_name():
    def hits(kind):
        return Series("hits", "Hits.", MetricKind.COUNTER, {"kind": kind})

    level = Series("level", "Level.", MetricKind.GAUGE, {})
    assert changed((hits("a"), 1.0), (level, -math.inf), (hits("b"), 2.5)).endswith(
        '# HELP hits Hits.\n# TYPE hits counter\nhits{kind="a"} 1\nhits{kind="b"} 2.5\n'
        "# HELP level Level.\n# TYPE level gauge\nlevel -Inf\n"
    )


def test_a_histograms_buckets_are_cumulative():
    sizes = Series("size", "Sizes.", MetricKind.HISTOGRAM, {"of": "x"}, (0.5, 2.0))
    assert changed((sizes, 0.5), (sizes, 1.0), (sizes, 9.0)).splitlines()[-5:] == [
        'size_count{of="x"} 3',
        'size_sum{of="x"} 10.5',
        'size_bucket{of="x",le="0.5"} 1',
        'size_bucket{of="x",le="2"} 2',
        'size_bucket{of="x",le="+Inf"} 3',
    ]


def test_a_users_text_stays_inside_its_label_and_description():
    text = 'a"} 1\nforged{x="\\n'
    scraped = changed((Series("level", text, MetricKind.GAUGE, {"user": text}), 1.0))
    *_, family = text_string_to_metric_families(scraped)
    assert (family.name, family.documentation) == ("level", text)
    assert [sample.labels for sample in family.samples] == [{"user": text}]


def test_generate_calls_are_summed_over_a_models_versions():
    models = [InventedModel(signature(), version=version) for version in (1, 2)]
    for model in models:
        model.activity = Activity(0, 0, {"engine": 2, "transformers": 0})
    lines = scrape(InventedRepository(*models)).splitlines()
    assert 'handrail_generate_calls_total{model="net",ran_on="engine"} 4.0' in lines
    assert 'handrail_generate_calls_total{model="net",ran_on="transformers"} 0.0' in lines


def test_the_metrics_port_serves_nothing_else():
    client = TestClient(AsgiApplication(build_application(Catalog([]), InventedRepository()).metrics_only))
    statuses = [client.get(path).status_code for path in ("/metrics", "/v2", "/health")]
    client.close()
    assert statuses == [200, 404, 404]


def test_metrics_can_be_switched_off():
    with client_of(InventedRepository(), allows_metrics=False) as client:
        assert client.get("/metrics").status_code == 404
