"""Deciding, before tokenizing, which documents to drop and under what name."""
