"""The kinds of report. Each collects the trees of spans in one pass, and prints them as text, JSON or CSV."""
