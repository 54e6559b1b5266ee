"""Errors, reports, files and templates: infrastructure without any mathematics."""
