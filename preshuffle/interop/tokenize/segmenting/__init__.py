"""Cuts documents into sentences, and marks the words of Chinese text."""
