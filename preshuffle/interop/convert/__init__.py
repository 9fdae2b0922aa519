"""Turns raw text into JSON Lines, shuffled or in input order."""
