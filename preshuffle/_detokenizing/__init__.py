"""Turns rows back into text."""
