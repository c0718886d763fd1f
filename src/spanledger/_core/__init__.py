"""Values and pure functions for usage, prices, budgets, outcomes and reports. Nothing here imports OpenTelemetry."""
