"""Errors that a user can act on. The command line prints their message without a traceback."""


class BanditStreamError(Exception):
    """The message names the cause and, where there is one, the fix."""


class InputError(BanditStreamError, ValueError):
    """An argument, a file or an event is not usable."""


class SettingsError(InputError):
    """The settings are wrong, or do not fit what is stored."""


class ClusterError(BanditStreamError):
    """Kafka is unreachable, or its topics are in a state that needs an operator."""
