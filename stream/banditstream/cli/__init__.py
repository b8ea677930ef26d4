"""The `banditstream` command. Each subcommand is a module here that defines `command`.

Those modules import the rest of the package inside their functions, so that `--help` stays quick.
"""

import gc
import pkgutil
from importlib import import_module
from typing import Any

import click

from banditstream.cli._options import group_config_option
from banditstream.errors import BanditStreamError

_EXTRAS = {"polars": "offline", "matplotlib": "offline", "sklearn": "offline", "torch": "banditnet"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (BanditStreamError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if package not in _EXTRAS:
                raise
            extra = "banditnet" if ctx.invoked_subcommand == "train" else _EXTRAS[package]
            raise click.ClickException(
                f"this needs {package}, which comes with the `{extra}` extra. "
                f'In the banditstream checkout, run: pip install ".[{extra}]"'
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="banditstream")
@group_config_option
def main() -> None:
    """Pick what to show each visitor and learn from their clicks, on Kafka.

    Start with `banditstream demo`.
    """
    gc.set_threshold(200_000)  # every command works in batches of short-lived objects without cycles
