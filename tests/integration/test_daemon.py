import itertools
import json
import subprocess
import sys

import pytest

from guard_telemetry.state import EnginePublisher, GuardPublisher, GuardState, Key
from guard_telemetry.state.metrics import METRICS
from tests.daemon.serving import Daemon
from tests.integration.servers import wait_until
from tests.integration.services import Prometheus, Redis, program
from tests.power.scripted_nvml import STUCK, driver  # noqa: F401


def printed(asset):
    command = [sys.executable, "-m", "guard_telemetry", "serve", "--print", asset]
    return subprocess.check_output(command, text=True)


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "alerts.yml").write_text(printed("alerts"))
    return tmp_path / "alerts.yml"


def test_each_alert_fires_when_it_should_and_has_a_remedy(rules, tmp_path):
    promtool("check", "rules", rules)
    assert rules.read_text().count("remedy:") == rules.read_text().count("- alert:")
    cases = [  # series, its value each minute, the alert, the minutes at which it fires and not
        ("violations_total", "0x15 1x20", "GuardViolation", 17, [14, 30]),
        ("violations_total", "_x5 1x20", "GuardViolation", 6, [20]),
        ("engine_guarded", "1x5 0x20", "GuardNotActive", 17, [5, 10]),
        ("guard_active", "1x15 0x20", "GuardNotActive", 27, [14]),
        ("reader_failing", "0x15 1x20", "GuardNotActive", 27, [14]),
        ("gpu_hot_idle", "0 1 1 0 1x10", "GpuHotWhileIdle", 10, [2, 5]),
        ('engine_status{status="hung"}', "0x5 1x5", "EngineHung", 8, [4]),
        ("store_up", "1x5 0x5", "EngineStateStoreDown", 9, [4]),
    ]
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": f"guard_telemetry_{series}", "values": values}],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": "{}", "value": 1}] if minute == firing else [],
                }
                for minute in (firing, *quiet)
            ],
        }
        for series, values, alert, firing, quiet in cases
    ]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_prometheus_answers_the_dashboard_and_sees_a_fatal_hit(tmp_path, rules, driver):  # noqa: F811
    driver.add(**STUCK, uuid="GPU-a", pids=[1])
    tokens = itertools.count(100, 10)
    fields = {m.field: {"x": 1} if m.label else 1 for m in METRICS} | {"idle_s": 100}
    guard = GuardState('a"\\', 0, True, "raise", "GPU-a", ["token_ids"], {}, 1, 1, 1, True, False)
    with (
        Redis(tmp_path) as redis,
        Daemon(redis.uri) as daemon,
        Prometheus(tmp_path, daemon.url, rules) as prometheus,
    ):
        engine = EnginePublisher(redis.uri, guard.engine_id)
        rank = GuardPublisher(redis.uri, Key(guard.engine_id, 0), lambda: guard)

        def answers(query):
            engine.update(lambda: fields | {"generated_tokens_total": next(tokens)})
            return prometheus.query(query)

        dashboard = json.loads(printed("dashboard"))
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        assert len(queries) > 20
        variables = {"$instance": ".*", "$engine": ".*", "$__rate_interval": "1m", "$__range": "1h"}
        for variable in dashboard["templating"]["list"][1:]:
            queries.append(variable["query"].removeprefix("label_values(").rpartition(",")[0])
        for query in [*queries, 'ALERTS{alertname="GpuHotWhileIdle"}']:
            for variable, value in variables.items():
                query = query.replace(variable, value)
            wait_until(lambda query=query: answers(query), 60, query)
        promtool("check", "metrics", text=daemon.get("/metrics")[1])
        assert not prometheus.query('ALERTS{alertname!="GpuHotWhileIdle", severity="critical"}')

        guard.violations = {"token_ids": 1}
        rank.close()
        engine.close()
        (alert,) = wait_until(
            lambda: prometheus.query('ALERTS{alertname="GuardViolation"}'), 30, "the alert"
        )
        assert alert["metric"]["engine_id"] == guard.engine_id

        redis.kill()
        wait_until(lambda: prometheus.query("guard_telemetry_store_up == 0"), 30, "the outage")
        redis.start()
        wait_until(lambda: prometheus.query("guard_telemetry_store_up == 1"), 30, "the recovery")
        assert prometheus.query("guard_telemetry_violations_total == 1")
        assert prometheus.query("guard_telemetry_engine_up == 0")
