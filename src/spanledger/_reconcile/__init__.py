"""Compares traces with what a provider says that it billed, for `spanledger reconcile`.

1. `export_files.py` opens each export that the user has saved, and finds out which provider's it is.
2. `openai_exports.py` and `anthropic_exports.py` turn its rows, whose cells `cells.py` parses, into the types of
   `bill.py`, which are the same for every provider.
3. `statement.py` joins the exports of one provider and measure, so that nothing counts twice.
4. `comparison.py` takes the calls that `_report` reads from the traces, and compares both sides by day and model.
5. `output.py` prints the result, or writes it as JSON.

As in `_report`, a time is in nanoseconds since 1970 and a cost is in picodollars.
"""
