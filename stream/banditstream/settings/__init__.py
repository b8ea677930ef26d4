"""Settings: their shape and defaults, and how they are read."""

from banditstream.settings.loading import load_settings, parse_settings
from banditstream.settings.sections import Settings

__all__ = ["Settings", "load_settings", "parse_settings"]
