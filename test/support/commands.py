"""The command line, run in this process. Tests get it as the `cli` fixture."""

import json

from torchdelta.cli import main


class Commands:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        """The exit status, and what went to standard output and standard error."""
        self._capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *self._capsys.readouterr()

    def text(self, *arguments):
        status, output, errors = self(*arguments)
        assert (status, errors) == (0, "")
        return output

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments, status=1):
        found, _, errors = self(*arguments)
        (line,) = errors.splitlines()
        assert found == status and line.startswith(f"torchdelta {arguments[0]}: ")
        return line
