"""The commands that read and write other tools' files."""
