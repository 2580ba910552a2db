"""Lists the command line's commands and options."""

import typer.main

from metric_broker.cli.main import app


def iter_commands(command=None, name=""):
    command = command or typer.main.get_command(app)
    if children := getattr(command, "commands", None):
        for child_name, child in children.items():
            yield from iter_commands(child, f"{name} {child_name}".strip())
    else:
        yield name, command


def list_options(command):
    return [option for parameter in command.params for option in parameter.opts if option.startswith("-")]
