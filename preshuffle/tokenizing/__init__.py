"""Resolving a tokenizer and encoding text with the fastest engine that gives its ids."""
