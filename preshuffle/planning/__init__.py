"""Deciding, on the document index alone, which tokens go where."""
