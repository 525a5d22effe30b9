import asyncio
from types import SimpleNamespace

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from guard_telemetry.engines.sglang.server import Metrics

OPEN_METRICS = [(b"accept", b"application/openmetrics-text; version=1.0.0")]


def scrape(stock, headers):
    sent, routes = [], [SimpleNamespace(path="/metrics", app=stock)] if stock else []
    routes.insert(0, SimpleNamespace(path="/metrics", app=Metrics(routes)))

    async def send(message):
        sent.append(message)

    asyncio.run(routes[0].app({"headers": headers}, None, send))
    return sent[0], sent[1]["body"].decode()


def answering(status, body):
    async def app(scope, receive, send):
        assert b"accept-encoding" not in dict(scope["headers"])
        headers = [(b"Content-Length", str(len(body)).encode())]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return app


def test_our_series_and_sglangs_make_one_valid_page():
    stock = answering(200, b"# TYPE sglang:up gauge\nsglang:up 1.0\n# EOF\n")
    start, body = scrape(stock, [*OPEN_METRICS, (b"accept-encoding", b"gzip")])
    names = [family.name for family in text_string_to_metric_families(body)]
    assert (names[0], names[-1], start["headers"]) == (
        "guard_telemetry_build_info",
        "sglang:up",
        [],
    )


def test_a_failed_page_of_sglangs_stays_as_it_is():
    start, body = scrape(answering(503, b"failed"), [])
    assert (start["status"], body) == (503, "failed")


def test_there_is_a_page_without_sglangs():
    start, body = scrape(None, [])
    assert start["status"] == 200 and "guard_telemetry_build_info{" in body
