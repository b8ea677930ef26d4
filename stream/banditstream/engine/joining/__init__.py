"""Holds each decision open for its clicks, and closes it into an outcome."""
