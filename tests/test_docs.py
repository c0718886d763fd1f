import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from cli_apps import CLIENT, SCRIPTS
from cli_collector import collector
from scripted_provider import Reply, agent_script

import spanledger
from spanledger._config.loading import load
from spanledger._config.settings import Settings
from spanledger._otel import names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.name}-{number}")
        for page in PAGES
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", read(page), re.M | re.S), 1)
    ]


def read(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize("program", blocks("python"))
def test_a_python_example_runs(program, provider, tmp_path):
    provider.script = agent_script()
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert "could not" not in ran.stderr


@pytest.mark.parametrize("settings", blocks("toml"))
def test_a_configuration_example_is_valid(settings, tmp_path):
    (tmp_path / "spanledger.toml").write_text(settings, "utf-8")
    loaded, problems = load({}, config=tmp_path / "spanledger.toml")
    assert problems == []
    assert loaded != Settings()


def shell(script, directory):
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["sh", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)


def commands(page):
    """The lines of its shell examples, but for those that install or need Docker."""
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", read(ROOT / page), re.M | re.S)).splitlines()
    return [line for line in lines if not re.search(r"^(pip|make) |docker ", line)]


@pytest.mark.parametrize(
    ("page", "receipts"),
    [
        ("README.md", 5),
        ("docs/trace-an-app.md", 2),
        ("docs/jaeger.md", 1),
        pytest.param("docs/services.md", 2, marks=pytest.mark.integration),
    ],
)
def test_a_pages_commands_trace_an_app(page, receipts, provider, tmp_path):
    pytest.importorskip("mcp" if page == "docs/services.md" else "langchain_openai")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "app.py").write_text(f"{CLIENT}\nask()")
    script = "\n".join(line for line in commands(page) if not line.startswith(("pytest", "spanledger reconcile")))
    with collector() as received:
        ran = shell(script.replace("http://localhost:4318", *received.environment.values()), tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert len(re.findall(r"^spanledger: \$[\d.]+ for \d+ model call", ran.stderr, re.M)) == receipts
    assert bool(received.span_names) == ("4318" in script)


def test_the_commands_that_cap_a_script_stop_it_where_the_guide_says(provider, tmp_path):
    (tmp_path / "nightly_job.py").write_text(f"{CLIENT}\nask(tools=TOOLS)")
    endless = "import contextlib, spanledger\nwith contextlib.suppress(Exception), spanledger.turn('eval'):"
    (tmp_path / "eval.py").write_text(f"{CLIENT}\n{endless}\n  for _ in range(50): ask(max_tokens=20_000)")
    provider.script = lambda asked: Reply(tools=asked.tools, input=0, output=20_000)  # $0.20
    ended = []
    for command in commands("docs/cap-a-script.md"):
        provider.bill.clear()
        ended.append((shell(command, tmp_path).returncode, len(provider.bill)))
    assert ended == [(3, 25), (3, 25), (0, 20), (3, 1)]


def test_the_commands_for_reports_run_on_the_demos_traces(tmp_path):
    pytest.importorskip("langchain_openai")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    pages = "".join(
        read(ROOT / "docs" / name) for name in ("month-end.md", "reference/report.md", "reference/reconcile.md")
    )
    (tmp_path / "prices.toml").write_text(re.search(r"^```toml\n(.*?)^```", pages, re.M | re.S)[1])
    scripts = [block for block in re.findall(r"^```sh\n(.*?)^```", pages, re.M | re.S) if "docker" not in block]
    ran = shell("".join(scripts), tmp_path)
    assert (ran.returncode, ran.stderr) == (0, "spanledger: wrote spend.html\n" * pages.count("--html spend.html"))
    assert "the traces agree with the bill in 2 rows" in ran.stdout
    assert "Repricing changed 10 calls. As recorded, the total was $0.0131." in ran.stdout
    assert re.search(r"^globex,[\d-]{10},gpt-4o-2024-08-06,0.0025125,853,38,0,", read(tmp_path / "spend.csv"), re.M)
    assert len(read(tmp_path / "calls.csv").splitlines()) == 11
    assert "acme" in read(tmp_path / "spend.html")


def shipped(name):
    return yaml.safe_load(read(ROOT / "collector-config" / name))


def test_every_alert_is_seen_to_fire_and_to_stay_quiet_and_is_documented():
    alerts = {rule["alert"] for group in shipped("rules.yaml")["groups"] for rule in group["rules"] if "alert" in rule}
    cases = [case for test in shipped("rules.test.yaml")["tests"] for case in test.get("alert_rule_test", ())]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == alerts
    assert {case["alertname"] for case in cases if "exp_alerts" not in case} == alerts
    page = read(ROOT / "docs/reference/stack.md")
    assert set(re.findall(r"^\| `(Spanledger\w+)`", page, re.MULTILINE)) == alerts


def test_the_reference_has_every_name_and_no_other():
    emitted = {value for key, value in vars(names).items() if key.isupper() and not key.startswith("SCOPE")}
    families = "|".join({name.partition(".")[0] for name in emitted})
    assert set(re.findall(rf"`((?:{families})\.[a-z_.]+)`", read(ROOT / "docs/reference/telemetry.md"))) == emitted


def test_the_api_page_has_every_public_name():
    page = read(ROOT / "docs/reference/python-api.md")
    assert [name for name in spanledger.__all__ if not re.search(rf"[`.]{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", read(target).lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
