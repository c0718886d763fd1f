"""Runs the report in this process, and reads its output in each format."""

import csv
import io
import json
from datetime import datetime

import openai
from report_spans import run, write


class Reports:
    """Reports on one trace file. `err` has the warnings of the latest."""

    def __init__(self, path, capsys):
        self.path = path
        self.err = ""
        self._capsys = capsys

    def of(self, spans):
        write(self.path, spans)
        return self

    def text(self, *options, code=0):
        assert run(self.path, *options) == code
        out, self.err = self._capsys.readouterr()
        return out

    def rows(self, *options):
        """Return the lines of the text, without their padding."""
        return [" ".join(line.split()) for line in self.text(*options).splitlines()]

    def json(self, *options):
        return json.loads(self.text("--json", *options))

    def csv(self, *options):
        return list(csv.DictReader(io.StringIO(self.text("--csv", *options).removeprefix("\ufeff"))))

    def error(self, *options):
        assert self.text(*options, code=2) == ""
        return self.err


def ask(question="Hello", model="gpt-4o", **options):
    messages = [{"role": "user", "content": question}]
    return openai.OpenAI(max_retries=2).chat.completions.create(model=model, messages=messages, **options)


def at(time, seconds=1):
    """Return the fields of a span that begins at an ISO time in UTC, and lasts so long."""
    start = int(datetime.fromisoformat(time + "Z" if "T" in time else time + "T12:00Z").timestamp()) * 10**9
    return {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + int(seconds * 10**9))}
