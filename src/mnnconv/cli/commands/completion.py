from __future__ import annotations

from importlib import resources

from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.pipeline.options.kinds import Text


class Arguments(CommandOptions):
    shell: Text[str] = Text("SHELL", choices=("bash", "zsh", "fish"), required=True)


@takes(Arguments)
def command(options: Arguments, terminal: Terminal) -> None:
    """Print the script that completes commands, flags, choices and files in bash, zsh or fish.

    \b
      eval "$(mnnconv completion bash)"    # in ~/.bashrc
      eval "$(mnnconv completion zsh)"     # in ~/.zshrc, after compinit
      mnnconv completion fish | source     # in ~/.config/fish/config.fish
    """
    script = (resources.files("mnnconv.cli") / "shells" / f"mnnconv.{options.shell}").read_text("utf-8")
    for line in script.splitlines():
        terminal.line(line)
    terminal.result({"shell": options.shell, "script": script})
