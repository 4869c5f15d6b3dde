import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from pdspec.launch.cli import main
from tests.conformance import cases
from tests.support.client import wait_until
from tests.support.cluster import split

DEPLOY = Path("deploy")


def test_the_dockerfiles_pass_hadolint(run):
    assert run("hadolint", *DEPLOY.glob("Dockerfile.*")) == ""


def test_the_compose_commands_are_accepted():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    assert [main([*service["command"].split(), "--dry-run"]) for service in services] == [0, 0, 0]


def test_rules_and_panels_parse_and_name_only_metrics_that_a_live_cluster_has(run, tmp_path):
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in targets]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    panel_rules = tmp_path / "panels.yaml"
    panel_rules.write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    checked = run("promtool", "check", "rules", DEPLOY / "alerts.yaml", panel_rules)
    assert checked.count("SUCCESS") == 2

    flags = f"--no-speculative-adaptive --hicache-storage-dir {tmp_path}"
    with split(cases.write("mixtral", tmp_path).target, flags) as cluster:
        cluster.ids("abc" * 9, 100)
        wait_until(lambda: cluster.metric("expert_imbalance"))
        exported = cluster.ok("/metrics")
    metrics = text_string_to_metric_families(exported)
    live = {sample.name for metric in metrics for sample in metric.samples}
    files = [*DEPLOY.glob("*.*ml"), *DEPLOY.glob("*.json")]
    files += [*Path("helm").rglob("*.yaml"), *Path("docs").glob("*.md")]
    named = {name for file in files for name in re.findall(r"\bpdspec_[a-z_]+", file.read_text())}
    assert len(named) > 20
    assert not {name for name in named if name not in live and f"{name}_sum" not in live}


def test_a_tier_that_keeps_failing_fires_its_alert_and_one_fault_does_not(run, tmp_path):
    """A worker reports a problem for only some seconds after each fault, so most scrapes may miss it."""
    values = {"often": "0 0 1 " * 10, "once": "0 1 0x28"}
    series = [{"series": f'pdspec_tier_problem{{worker="{name}"}}', "values": values[name].strip()} for name in values]
    firing = {
        "expr": 'count by (worker) (ALERTS{alertname="PdspecTierFails", alertstate="firing"})',
        "exp_samples": [{"labels": '{worker="often"}', "value": 1}],
    }
    checks = [firing | {"eval_time": time} for time in ("13m", "25m")]
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    file = tmp_path / "tests.yaml"
    file.write_text(yaml.dump({"rule_files": [str((DEPLOY / "alerts.yaml").resolve())], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", file)
