"""The page in a real browser: what is drawn where, and that text from a trace stays text."""

import json
import re
import shutil
from html import unescape

import pytest
import report_week
from cli_apps import plainly
from report_spans import call, ours, turn

pytestmark = pytest.mark.integration

HOSTILE = """</pre></span>"><img src=x onerror="document.title='run'"><script>document.title='run'</script>"""
OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-default-apps",
    "--disable-domain-reliability",
    "--disable-breakpad",
    "--metrics-recording-only",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
# The page allows no script, so a second page holds it in a frame and measures it from there.
FRAME = """<!doctype html>
<iframe src="page.html" style="width:%dpx;height:900px"></iframe><pre id="found"></pre><script>
onload = () => {
  const page = document.querySelector("iframe").contentDocument;
  const all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  document.getElementById("found").textContent = JSON.stringify({
    title: page.title,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    injected: all("img, script").length,
    passages: all("pre").map(element => element.textContent),
    rows: all(".changes li, .trace li").map(row => ({
      name: row.querySelector(".name").textContent,
      track: box(row.querySelector(".track")),
      zero: row.querySelector("u") && box(row.querySelector("u")).left,
      bars: Object.fromEntries([...row.querySelectorAll("i")].map(bar => [bar.className, box(bar)])),
      colours: [...row.querySelectorAll("i")].map(bar => getComputedStyle(bar).backgroundColor),
    })),
  });
};
</script>"""


@pytest.fixture
def browse(reports, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium"

    def measure(*options, width=1200):
        reports.text(*options, "--html", tmp_path / "page.html")
        (tmp_path / "frame.html").write_text(FRAME % width)
        # The sandbox cannot start as root, as CI runs. The browser opens only these two files.
        flags = ("--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", *OFFLINE)
        profile = f"--user-data-dir={tmp_path / 'profile'}"
        ended = plainly(chromium, *flags, profile, "--dump-dom", (tmp_path / "frame.html").as_uri())
        found = re.search(r'<pre id="found">(.+?)</pre>', ended.out, re.S)
        assert found, ended.err
        return json.loads(unescape(found[1]))

    return measure


@pytest.mark.parametrize("width", [1200, 380])
def test_the_chart_draws_each_part_to_scale_and_on_its_side_of_zero(reports, browse, width):
    spans, _, culprit = report_week.two_weeks("tenant", seed=1)
    options = ("--compare", *report_week.WEEKS)
    found = reports.of(spans).json(*options)
    page = browse(*options, width=width)
    assert not page["overflows"]
    assert [row["name"] for row in page["rows"][:2]] == ["All spend", culprit]

    first = page["rows"][1]
    pixels_per_dollar = first["bars"]["volume"]["width"] / found["changes"][0]["from_volume_usd"]
    assert first["bars"]["volume"]["width"] > first["track"]["width"] / 2
    assert len(set(first["colours"])) == 3
    for row, change in zip(page["rows"], [found["total"], *found["changes"]], strict=False):
        for part, bar in row["bars"].items():
            dollars = change[f"from_{part}_usd"]
            assert bar["width"] == pytest.approx(abs(dollars) * pixels_per_dollar, abs=1)
            assert bar["left"] >= row["zero"] - 1 if dollars > 0 else bar["right"] <= row["zero"] + 1
            assert row["track"]["left"] - 1 <= bar["left"] <= bar["right"] <= row["track"]["right"] + 1


def test_names_and_content_stay_text(reports, browse):
    root = turn(HOSTILE, attributes={"tenant.id": HOSTILE})
    result = f"{HOSTILE}\n{'x' * 3000}"
    tool = ours("tool_call", HOSTILE, root, {"gen_ai.tool.call.result": result})
    reports.of([root, tool, call(root)])

    trace = browse("--trace", root["traceId"], "--content")
    assert (trace["passages"], trace["rows"][1]["name"]) == ([result], HOSTILE)
    comparison = browse("--compare", "2023-10", "2023-11", "--by", "tenant.id")
    assert comparison["rows"][1]["name"] == HOSTILE
    for page in (trace, comparison):
        assert (page["injected"], page["overflows"], page["title"]) == (0, False, "Model spend: $0.0100")
