"""Instruments that diagnose token-level bugs. Each returns a `report.Report`."""
