"""Formats results for a terminal, as JSON, or as HTML."""
