"""Where windows are cut, in any zone and from any day."""

import random
import zoneinfo
from datetime import UTC, datetime, timedelta

import pytest
from seeds import each_seed

from spanledger import Budget
from spanledger._core.budget import calendar_of
from spanledger._core.windows import WEEKDAYS, window_of

STEP_S = 900  # Since 2012, every zone's offsets and changes fall on quarters of an hour.
ODD_ZONES = [
    "America/Havana",
    "America/Santiago",
    "America/Nuuk",
    "Asia/Beirut",
    "Atlantic/Azores",
    "Australia/Lord_Howe",
    "Antarctica/Troll",
    "Pacific/Chatham",
    "Europe/Dublin",
]


def window_at(moment, window, **options):
    budget = Budget(per="all", window=window, model_calls=1, **options)
    return window_of(window, moment, calendar_of(budget))


@pytest.mark.parametrize(
    ("window", "zone", "starts_on", "now", "start", "end"),
    [
        ("day", "Europe/Berlin", None, "2026-03-29T12:00", "2026-03-28T23:00", "2026-03-29T22:00"),
        ("day", "Europe/Berlin", None, "2026-10-25T22:30", "2026-10-24T22:00", "2026-10-25T23:00"),
        ("day", "America/Havana", None, "2024-03-10T05:00", "2024-03-10T05:00", "2024-03-11T04:00"),  # no midnight
        ("day", "America/Havana", None, "2024-11-03T05:30", "2024-11-03T04:00", "2024-11-04T05:00"),  # two of them
        ("day", "America/St_Johns", None, "2010-11-07T03:00", "2010-11-07T02:30", "2010-11-08T03:30"),  # back to 23:01
        (
            "day",
            "Pacific/Apia",
            None,
            "2011-12-30T09:00",
            "2011-12-29T10:00",
            "2011-12-30T10:00",
        ),  # The 30th is skipped.
        ("hour", "Asia/Kolkata", None, "2026-01-01T10:00", "2026-01-01T09:30", "2026-01-01T10:30"),
        ("hour", "Australia/Lord_Howe", None, "2024-10-05T15:40", "2024-10-05T15:30", "2024-10-05T16:00"),
        ("week", "America/New_York", "Sunday", "2026-03-08T05:00", "2026-03-08T05:00", "2026-03-15T04:00"),
        ("month", None, 31, "2027-02-27T00:00", "2027-01-31T00:00", "2027-02-28T00:00"),
        ("month", None, 30, "2028-02-28T23:59", "2028-01-30T00:00", "2028-02-29T00:00"),
        ("month", None, 31, "2028-02-29T00:00", "2028-02-29T00:00", "2028-03-31T00:00"),
        ("month", "Europe/Berlin", 15, "2027-01-14T22:59", "2026-12-14T23:00", "2027-01-14T23:00"),
    ],
)
def test_a_window_is_cut_where_the_zones_calendar_says(window, zone, starts_on, now, start, end):
    now, start, end = (datetime.fromisoformat(f"{text}Z").timestamp() for text in (now, start, end))
    assert window_at(now, window, timezone=zone, starts_on=starts_on) == (start, end)


def is_a_cut(moment, window, zone, first_day):
    """By comparing what the clocks show at a moment with what they showed a second earlier."""
    before, after = (datetime.fromtimestamp(at, zone) for at in (moment - 1, moment))
    if window == "hour":
        return after.minute == 0 or after.utcoffset() != before.utcoffset()
    if after.date() <= before.date():
        return False
    if window == "week":
        return after.strftime("%A").lower() == first_day
    if window == "month":
        is_last_day = (after.date() + timedelta(days=1)).day == 1
        return after.day == first_day or (is_last_day and after.day < first_day)
    return True


def near_a_change_of_clocks(chance, zone):
    day = datetime(chance.randint(2015, 2040), chance.randint(1, 12), 1, tzinfo=UTC)
    offset = day.astimezone(zone).utcoffset()
    for _ in range(200):
        day += timedelta(days=1)
        if day.astimezone(zone).utcoffset() != offset:
            break
    return day.timestamp()


@each_seed(40, quick=2)
def test_windows_agree_with_a_walk_along_the_clock(seed):
    chance = random.Random(seed)
    every_zone = sorted(name for name in zoneinfo.available_timezones() if "/" in name)
    for window in ["hour"] * 150 + ["day"] * 80 + ["week"] * 10 + ["month"] * 15:
        name = chance.choice(chance.choice([ODD_ZONES, every_zone]))
        zone = zoneinfo.ZoneInfo(name)
        first_day = {"week": chance.choice(WEEKDAYS), "month": chance.choice([1, 15, 28, 29, 30, 31])}.get(window)
        now = near_a_change_of_clocks(chance, zone) - chance.uniform(0, 86400)

        start = int(now) // STEP_S * STEP_S
        end = start + STEP_S
        while not is_a_cut(start, window, zone, first_day):
            start -= STEP_S
        while not is_a_cut(end, window, zone, first_day):
            end += STEP_S
        for moment in (now, start, end - 0.001):
            assert window_at(moment, window, timezone=name, starts_on=first_day) == (start, end), (name, window, now)


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ({"timezone": " europe/berlin"}, {"timezone": "Europe/Berlin"}),
        ({"timezone": zoneinfo.ZoneInfo("Asia/Tokyo")}, {"timezone": "Asia/Tokyo"}),
        ({"timezone": UTC}, {"timezone": "UTC"}),
        ({"starts_on": "05"}, {"starts_on": 5}),
        ({"starts_on": "Sun", "window": "week"}, {"starts_on": "sunday"}),
    ],
)
def test_a_zone_and_a_first_day_have_one_normal_form(given, normal):
    budget = Budget(**{"per": "all", "window": "month", "cost_usd": 1, **given})
    assert {name: getattr(budget, name) for name in normal} == normal


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"timezone": "Europe/Berln"}, "unknown timezone 'Europe/Berln'. Did you mean 'Europe/Berlin'"),
        ({"timezone": "New York"}, "Did you mean 'America/New_York'"),
        ({"timezone": "GMT+2"}, "'GMT\\+2'. Use a name from the IANA database"),
        *(({"timezone": wrong}, "unknown timezone") for wrong in ("", "Europe", "localtime", "../UTC", 2, "x" * 9999)),
        ({"timezone": "UTC", "window": None}, "timezone needs a window"),
        ({"starts_on": 1, "window": "day"}, "starts_on needs window"),
        ({"starts_on": 0, "window": "week"}, "unknown weekday in starts_on 0. Use one of: monday"),
        *(({"starts_on": wrong}, "a day of the month from 1 to 31") for wrong in (0, 32, -1, 1.5, True, "monday")),
    ],
)
def test_a_wrong_zone_or_first_day_is_explained(given, message):
    with pytest.raises(ValueError, match=message):
        Budget(**{"per": "all", "window": "month", "cost_usd": 1, **given})
