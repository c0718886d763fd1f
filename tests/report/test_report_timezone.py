"""`report --timezone`, around the night in which Berlin's clocks go back and at the end of that month."""

import time
from datetime import datetime

import pytest
from report_spans import call, run, run_json, turn, write

BERLIN = ("--timezone", "Europe/Berlin")
COSTS = {
    "2026-10-24T21:59": 1.0,
    "2026-10-24T22:00": 2.0,
    "2026-10-25T00:30": 4.0,
    "2026-10-25T01:30": 8.0,
    "2026-10-25T22:59": 16.0,
    "2026-10-25T23:00": 32.0,
    "2026-10-31T23:00": 64.0,
}


def nanoseconds(utc):
    return int(datetime.fromisoformat(f"{utc}Z").timestamp()) * 10**9


@pytest.fixture
def file(tmp_path):
    spans = []
    for utc, cost in COSTS.items():
        times = dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano"), str(nanoseconds(utc)))
        root = turn(attributes={"spanledger.total.model_calls": 1}, **times)
        spans += [root, call(root, cost=cost, **times)]
    return write(tmp_path / "autumn.jsonl", spans)


def groups(capsys, *arguments):
    return {group["key"]: group["cost_usd"] for group in run_json(capsys, *arguments)["groups"]}


def test_hours_days_and_months_are_the_zones(file, capsys):
    days = {"2026-10-24": 1, "2026-10-25": 30, "2026-10-26": 32, "2026-11-01": 64}
    assert groups(capsys, file, "--by", "day", *BERLIN) == days
    assert groups(capsys, file, "--by", "month", *BERLIN) == {"2026-10": 63, "2026-11": 64}
    assert groups(capsys, file, "--by", "month") == {"2026-10": 127}

    hours = groups(capsys, file, "--by", "hour", "--where", "day=2026-10-25", *BERLIN)
    assert hours == {
        "2026-10-25T00:00": 2,
        "2026-10-25T02:00+02:00": 4,
        "2026-10-25T02:00+01:00": 8,
        "2026-10-25T23:00": 16,
    }
    assert list(hours.values()) == [2, 4, 8, 16]
    assert groups(capsys, file, "--by", "hour", "--timezone", "Asia/Kolkata")["2026-10-25T03:00"] == 3


@pytest.mark.parametrize(
    ("options", "cost"),
    [
        (["--since", "2026-10-25", "--until", "2026-10-26"], 30),
        (["--since", "2026-11"], 64),
        (["--until", "2026-10-25T00:00"], 1),
        (["--until", "2026-10-25T00:00 UTC"], 3),
        (["--until", "2026-10-25T00:00Z"], 3),
        (["--where", "day=2026-W43"], 31),
        (["--where", "month=2026-10"], 63),
        (["--where", "hour=2026-10-25T02:00+01:00"], 8),
        (["--where", "day=yesterday"], 30),
    ],
)
def test_times_are_read_in_the_zone_unless_they_name_another(file, capsys, monkeypatch, options, cost):
    monkeypatch.setattr(time, "time_ns", lambda: nanoseconds("2026-10-25T23:10"))
    assert run_json(capsys, file, *options, *BERLIN)["total"]["cost_usd"] == cost


def test_a_comparison_is_of_the_zones_days(file, capsys):
    result = run_json(capsys, file, "--compare", "2026-10-25", "2026-10-26", "--by", "model", *BERLIN)
    assert result["periods"]["before"] == {
        "since": "2026-10-25T00:00:00.000+02:00",
        "until": "2026-10-26T00:00:00.000+01:00",
    }
    assert [change["change_usd"] for change in result["changes"]] == [2]


def test_each_format_shows_the_zones_times(file, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    page = tmp_path / "page.html"
    assert run(file, "--turns", "--html", page, *BERLIN) == 0
    text = capsys.readouterr().out
    assert "time (Europe/Berlin)" in text
    assert "2026-11-01 00:00:00" in text

    html = page.read_text("utf-8")
    assert "for each day, in Europe/Berlin" in html
    assert "Oct 25, gpt-4o: $30.00" in html
    assert "UTC" not in text + html

    for output in ("--csv", "--json"):
        assert run(file, "--turns", output, *BERLIN) == 0
        assert "2026-11-01T00:00:00.000+01:00" in capsys.readouterr().out


def test_a_mistyped_zone_is_bad_input(file, capsys):
    assert run(file, "--timezone", "Europe/Berln") == 2
    assert "Did you mean 'Europe/Berlin'?" in " ".join(capsys.readouterr().err.split())


def test_a_damaged_time_keeps_its_hour_in_a_zone_that_is_behind_utc(tmp_path, capsys):
    path = write(tmp_path / "spans.jsonl", [call(startTimeUnixNano="1", endTimeUnixNano="2")])
    assert groups(capsys, path, "--by", "hour", "--timezone", "America/St_Johns") == {"1969-12-31T20:00": 0.01}
