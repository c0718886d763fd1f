"""Usage, prices, budgets, outcomes and reports. Nothing here knows of OpenTelemetry."""
