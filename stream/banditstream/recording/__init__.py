"""Recordings: topics as files of JSON lines, and their replay. docs/replay.md has the format."""
