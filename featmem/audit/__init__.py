"""Verification, lineage, leakage and the report."""
