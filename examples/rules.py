"""For --map-function rules:tidy and --filter-function rules:keep."""

import unicodedata


def tidy(text, record):
    return unicodedata.normalize("NFC", text)


def keep(text, record):
    return not record["url"].startswith("https://spam.example/")
