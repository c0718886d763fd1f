"""Reads trace files, or a Jaeger, and shows what the traces spent.

A report is a pipeline. It never needs all spans in memory, as the input can hold millions.

1. Find and decode. `file_search.py` finds the files, `opening.py` and `files.py` read their lines, and `otlp.py`
   decodes each line with msgspec. `salvage.py` and `attribute_types.py` drop a bad value and keep the rest.
   `formats/` converts whatever is not OTLP JSON lines, and `jaeger_search.py` reads a Jaeger in place of files.
   `other_formats.py` explains a file that cannot be read at all.
2. Reduce. `reader.py` keeps the little that reports need of each span (`span.py`), above all what a call spent
   (`charges.py`, `spend.py`) and whose it was (`app_keys.py`). `reprice.py` can price each call again. A grouped report
   does not show tool rounds, tools or the app's own spans, so of those it keeps only a link from the span's id to its
   parent's. Only the trace that `--trace` names keeps more (`details.py`), and its content only with `--content`.
3. Collect. `trace_store.py` brings each trace's spans together, on disk if there are many. `missing.py` follows each
   process's running totals, to find the calls that are in no file.
4. Assemble, one trace at a time. `resumed.py` brings the parts of a resumed run together, and `linking.py` joins the
   spans into trees. `placeholders.py` stands in for absent parents, which are running or missing according to
   `writers.py`. `traces.py` drops the second records of a call, which `duplicates.py` finds, and the calls outside the
   `selection.py`. Then it sums the spend up each tree.
5. Consume. Each tree goes to whatever is being made. A consumer keeps only sums and the few turns that it will show.

   - `summary.py` has the totals, and `groups.py` the sums by the keys that `grouping.py` defines.
   - `tree_rows.py` chooses the rows of the call tree. `receipt.py` prints those and the summary through `layout.py`.
     `content.py` makes one trace's content readable.
   - `turn_list.py` lists the turns, and `compare/` explains the change between two periods.
   - `json_report.py` and `csv_report.py` write all of these for scripts and spreadsheets.
   - `html/` builds the page, with the advice of `findings.py`.
   - `_reconcile/comparison.py` compares the calls with a provider's bill.

`reader.py` drives steps 1 to 4, and is the place to start reading. Each kind of report in `views/` has its consumers,
and the commands in `_cli` connect the two.
`turn_receipt.py` joins at step 4: it makes spans from one turn's `Report`, so that the report prints as a receipt.

Throughout, a time is in nanoseconds since 1970 and a cost is in picodollars, unless its name says otherwise. "Our"
spans are those that spanledger wrote, and "third-party" spans are the model calls that another instrumentor wrote.
"""
