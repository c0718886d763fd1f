"""Which calls and periods are compared, and exports as people save them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from provider_exports import DAY, iso, table
from reconciling import reconcile
from report_spans import call, write

NOV_13 = 1_794_528_000
CONSOLE = "usage_date_utc,model,cost_usd\n2026-11-13,Claude Haiku 3.5,1234.50\n"
OPENAI = f"start_time,end_time,model,input_tokens,output_tokens\n{NOV_13},{NOV_13 + DAY},gpt-4o,1234567,1000\n"


def made(day=0, hour=12, provider="openai", facts=None, **more):
    at = str((NOV_13 + day * DAY + hour * 3600) * 10**9)
    return call(
        None, {"gen_ai.provider.name": provider, **(facts or {})}, startTimeUnixNano=at, endTimeUnixNano=at, **more
    )


def when(day=0):
    return {"start_time": NOV_13 + day * DAY, "end_time": NOV_13 + day * DAY + DAY}


def usage(*days, model="gpt-4o"):
    return table([when(day) | {"model": model, "input_tokens": 100, "output_tokens": 10} for day in days])


def cost(*items):
    return table([when() | {"amount_value": dollars, "line_item": item} for item, dollars in items])


def analytics(*rows, days=1, **more):
    times = {"starting_at": iso(NOV_13), "ending_at": iso(NOV_13 + days * DAY)}
    data = [
        times | {"group": {"model": "claude-haiku-4-5", **group}, "cost": {"amount": cents}} for group, cents in rows
    ]
    return json.dumps({"data": data, "has_more": False, **more})


def claude(day=0, hour=12):
    return made(day, hour, "anthropic", model="claude-haiku-4-5-20251001")


@pytest.fixture
def run(tmp_path):
    return lambda spans, *exports, options=(): reconcile(write(tmp_path / "t", spans), *exports, options=options)


def test_only_the_days_that_both_cover_are_compared(run):
    found = run([made(1), made(2), made(3)], usage(0, 1, 2))
    assert (found.code, [row["day"] for row in found.rows]) == (0, ["2026-11-14", "2026-11-15"])
    assert "Not compared: OpenAI's usage of 2026-11-13, which is outside" in found.text
    assert "Not compared: 1 call at times that OpenAI's usage lacks" in found.text


def test_a_day_between_two_traced_days_and_an_idle_day_of_the_export_are_compared(run):
    idle = f"{NOV_13 + 3 * DAY},{NOV_13 + 4 * DAY},,,\n"
    found = run([made(0), made(2), made(3)], usage(0, 1, 2) + idle)
    assert [row["input_tokens"]["gap"] for row in found.rows] == [0, 100, 0, -100]


def test_a_gap_on_a_day_that_the_traces_cover_in_part_says_how_to_leave_it_out(run):
    spans, export = [made(0), made(1), made(2)], usage(0, 0, 1, 2)
    assert "--since and --until leave those days out" in run(spans, export).text
    assert run(spans, export, options=["--since", "2026-11-14"]).code == 0
    assert "--since falls inside 2026-11-13" in run(spans, export, options=["--since", "2026-11-13T06:00"]).text


def test_a_period_that_is_named_is_compared_in_full(run):
    found = run([made(0), made(1)], usage(0, 1, 2), options=["--since", "2026-11-13", "--until", "2026-11-16"])
    assert [row["agrees"] for row in found.rows] == [True, True, False]


def test_an_idle_page_goes_only_with_pages_that_it_can_continue(run):
    def page(*days, results=(), has_more=False):
        return json.dumps({"data": [when(day) | {"results": results} for day in days], "has_more": has_more})

    first = page(0, results=[{"model": "gpt-4o", "input_tokens": 100, "output_tokens": 10}], has_more=True)
    spans = [made(0), made(1)]
    assert [row["agrees"] for row in run(spans, first, page(1)).rows] == [True, False]
    of_another_query = run(spans, first, page(0, 1))
    assert (of_another_query.code, "says has_more" in of_another_query.text) == (0, True)
    assert "does not say what it counts" in run(spans, page(0, 1)).text


def test_an_earlier_fetch_is_not_taken_for_another_page(run):
    noon = analytics(({}, "0.5"), data_refreshed_at=iso(NOV_13 + DAY // 2))
    later = analytics(({}, "1"), has_more=True, data_refreshed_at=iso(NOV_13 + DAY))
    assert "give only the later" in run([claude()], noon, later).text


def test_no_common_period_is_bad_input_and_not_agreement(run):
    found = run([made(5)], usage(0))
    assert found.code == 2
    assert "OpenAI's usage is of 2026-11-13 and the traces of 2026-11-18 12:00" in found.text


def test_comparing_stops_where_the_export_was_refreshed(run):
    export = analytics(({}, "1"), data_refreshed_at=iso(NOV_13 + 13 * 3600))
    assert run([claude(hour=12), claude(hour=14)], export).code == 0


def test_a_row_of_several_days_is_compared_as_one_without_other_products(run):
    export = analytics(({"product": "messages_api"}, "2"), ({"product": "claude_code"}, "900"), days=7)
    found = run([claude(0), claude(5)], export)
    assert (found.code, len(found.rows)) == (0, 1)
    assert "2026-11-13 to 2026-11-19 claude-haiku-4-5 $0.0200 $0.0200" in found.text
    assert "product claude_code is left out" in found.text


def test_pages_join_in_any_arrangement_and_a_missing_one_is_refused(run):
    pages = analytics(({"token_type": "a"}, "0.75"), has_more=True), analytics(({"token_type": "b"}, "0.25"))
    for files in (pages, ["".join(pages)], ["\r\n".join(pages).encode("utf-16")], [f"[{','.join(pages)}]"]):
        assert run([claude()], *files).code == 0
    assert "every page is needed" in run([claude()], pages[0]).text


def test_a_folder_of_pages_is_read_whole(run, tmp_path):
    (folder := tmp_path / "pages").mkdir()
    for day in (1, 2):
        (folder / f"{day}.CSV").write_text(usage(day))
    assert len(run([made(0), made(1), made(2)], usage(0), options=["--export", str(folder)]).rows) == 3


def test_other_sellers_own_servers_and_embeddings_are_not_held_against_completions(run):
    others = [
        made(provider="azure.ai.openai"),
        made(facts={"server.address": "openrouter.ai"}),
        made(model="llama-3", facts={"server.address": "127.0.0.1"}),
        made(model="text-embedding-3-small", facts={"gen_ai.operation.name": "embeddings"}, tokens=(70, None)),
    ]
    spans = [made(facts={"server.address": "gateway.internal"}), *others]
    found = run(spans, usage(0))
    assert found.code == 0
    assert "Not compared: 4 calls that these exports do not count" in found.text
    embeddings = table([when() | {"model": "text-embedding-3-small", "input_tokens": 70}])
    assert [row["agrees"] for row in run(spans, usage(0), embeddings).rows] == [True, True]


def test_a_model_that_only_the_traces_have_differs(run):
    new = made(model="gpt-99", facts={"server.address": "api.openai.com"})
    found = run([made(), made(model="gpt-4o-mini"), new], usage(0))
    assert [row["model"] for row in found.rows if not row["agrees"]] == ["gpt-4o-mini", "gpt-99"]


def test_an_export_that_is_not_grouped_by_model_is_held_against_all(run):
    found = run([made(), made(model="gpt-4o-mini")], cost(("", "0.02")))
    assert (found.code, [row["model"] for row in found.rows]) == (0, ["(all models)"])


def test_a_fee_in_a_row_of_its_own_is_matched_only_by_calls_that_had_fees(run):
    export = cost(("gpt-4o, input", "0.01"), ("web search tool calls", "0.025"))
    assert run([made(cost=0.035, facts={"spanledger.usage.units": '{"web_searches":1}'})], export).code == 0
    assert run([made(cost=0.035)], export).code == 1


def test_an_unpriced_call_explains_a_gap_but_does_not_make_it_agree(run):
    found = run([made(cost=None)], cost(("gpt-4o, input", "5")))
    assert (found.code, found.rows[0]["cost_usd"]["explained"]) == (1, 5)
    assert "explained by these calls: 1 unpriced" in found.text


def test_an_attempt_that_may_have_been_billed_explains_one_more_call(run):
    spans = [made(facts={"spanledger.usage.uncertain": True})]
    assert [run(spans, usage(*[0] * times)).code for times in (1, 2, 3)] == [0, 0, 1]


@pytest.mark.parametrize(
    "saved",
    [
        "Costs for November\r\n\r\n" + CONSOLE.replace("\n", "\r\n") + ",,\r\nTotal,,1234.50\r\n",
        "sep=;\n Usage Date UTC ;Model;COST_USD\n13.11.2026;Claude Haiku 3.5;1.234,50\n",
        CONSOLE.replace("2026-11-13", "11/13/2026").replace("1234.50", '"$1,234.50"'),
        CONSOLE.replace("2026-11-13", "13-Nov-26 00:00").replace(",", "\t").encode("utf-16"),
        CONSOLE.replace("usd\n", "usd,workspace\n").replace(".50\n", ".50,Büro\n").encode("cp1252"),
        OPENAI.replace(",", ";").replace("1234567", "1.234.567").replace("1000\n", "1000,0\n"),
        OPENAI.replace("1234567", '"1,234,567"') * 2,
    ],
    ids=range(7),
)
def test_a_file_that_a_spreadsheet_has_saved_reads_the_same(run, saved):
    twice = isinstance(saved, str) and saved.count("start_time") == 2
    spans = [made(tokens=(1234567, 1000)) for _ in range(1 + twice)]
    spans.append(made(provider="anthropic", model="claude-3-5-haiku-20241022", cost=1234.5))
    found = run(spans, saved, options=["--tolerance", "0"])
    assert (found.code, len(found.rows)) == (0, 1), found.text


@pytest.mark.parametrize(
    ("exports", "message"),
    [
        ([OPENAI.replace("input_tokens", "input_token")], "has no column 'input_tokens'. Is 'input_token' meant?"),
        ([CONSOLE.replace("cost_usd", "token_type")], "has no column 'cost_usd'"),
        (["day,spend\n2026-11-13,1\n"], "has no header with the column start_time or usage_date_utc"),
        ([CONSOLE.replace("2026-11-13", "01/02/2026")], "line 2: usage_date_utc '01/02/2026' may have the day or the"),
        ([CONSOLE.replace("1234.50", '"1,234"')], "could be thousands or decimals"),
        ([CONSOLE.replace("1234.50", "1,234.50")], "line 2 has more cells than the header"),
        ([CONSOLE.replace("1234.50", "")], "line 2: cost_usd is empty"),
        ([OPENAI.replace("output_tokens", "note")], "has no column 'output_tokens'"),
        ([CONSOLE.replace("1234.50", "NaN")], "cost_usd 'NaN' is not a number"),
        ([OPENAI.replace(str(NOV_13), "1.79E+09")], "has been rounded, as a spreadsheet does"),
        ([OPENAI[:-10]], "line 2 is cut short"),
        ([table([when() | {"amount_value": 1, "amount_currency": "eur"}])], "is not US dollars"),
        ([usage(0), usage(0, model="")], "not grouped alike, so it would count twice"),
        ([usage(0), usage(0).replace("100", "200")], "give different figures for the same row"),
        (
            [json.dumps({"data": [when() | {"results": [{"object": "organization.usage.images.result"}]}]})],
            "do not count",
        ),
        (['{"error": {"message": "a key"}}'], "is an API's error"),
        (['{"resourceSpans": []}'], "is a trace file"),
        (['{"data": ['], "is not valid JSON"),
        (["[" * 100_000], "is not valid JSON"),
        ([b"PK\x03\x04"], "is a workbook"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_exits_2_and_names_the_cause(run, exports, message):
    found = run([made()], *exports)
    assert found.code == 2
    assert message in found.text


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.sampled_from([CONSOLE, OPENAI, analytics(({}, "1"))]),
    st.integers(0, 200),
    st.integers(0, 12),
    st.text(max_size=6),
)
def test_a_damaged_export_is_read_or_refused(tmp_path_factory, export, start, length, noise):
    spans = write(tmp_path_factory.getbasetemp() / "damaged", [made(), claude()])
    found = reconcile(spans, export[:start] + noise + export[start + length :])
    assert found.text.startswith("spanledger: ")
    assert found.text.isprintable()
