"""Holds the ClickHouse views against `spanledger report`, on the same spans."""

from report_spans import line

from spanledger._report.spend import EXPORTED_FIGURES

ALL_KEYS = ("day", "tenant.id", "model")
ALWAYS = ("2020-01-01", "2100-01-01")


class History:
    """Spans that are both in a trace file and, by way of the Collector, in ClickHouse."""

    def __init__(self, pipeline, reports):
        self.reports = reports
        self._pipeline = pipeline

    def add_lines(self, lines):
        with self.reports.path.open("a") as file:
            file.writelines(lines)
        self._pipeline.load(lines)

    def add(self, *spans, resource=None):
        self.add_lines([line(*spans, resource=resource)])

    def view(self, name, period=ALWAYS, more=""):
        since, until = period
        query = f"SELECT * FROM spanledger.{name}(since = '{since}', until = '{until}'{more})"
        return self._pipeline.database.rows(query)

    def in_sql(self, keys=ALL_KEYS, period=ALWAYS):
        """Return the figures of each group, by its keys' values."""
        rows = self.view("spend_by", period, f", keys = {list(keys)}, timezone = 'UTC'")
        columns = [key if key in ("day", "model") else "tenant" for key in keys]
        return {tuple(row[column] for column in columns): _figures(row) for row in rows}

    def in_report(self, keys=ALL_KEYS, period=ALWAYS):
        groups = self.reports.json("--by", ",".join(keys), "--since", period[0], "--until", period[1])["groups"]
        return {tuple(group["keys"].values()): _figures(group) for group in groups}

    def agreed(self, keys=ALL_KEYS, period=ALWAYS):
        """Return the figures of each group, which must be the same in SQL and in the report."""
        groups = self.in_sql(keys, period)
        expected = self.in_report(keys, period)
        assert groups.keys() == expected.keys(), groups.keys() ^ expected.keys()
        for key, figures in groups.items():
            assert figures == expected[key], (key, figures.items() ^ expected[key].items())
        return groups

    def costs(self, key, period=ALWAYS):
        """Return the agreed cost for each value of a key, and whether it is exact."""
        groups = self.agreed([key], period)
        return {value: (figures["cost_usd"], figures["exact"]) for (value,), figures in groups.items()}


def _figures(row):
    return {name: row[name] for name in EXPORTED_FIGURES}
