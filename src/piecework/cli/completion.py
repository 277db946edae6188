"""`piecework completion`."""

from typing import Literal

from piecework.cli import app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that completes commands and options in a shell.

    Parameters
    ----------
    shell
        bash looks for `~/.local/share/bash-completion/completions/piecework`, zsh for `_piecework`
        in a folder of `$fpath`, and fish for `~/.config/fish/completions/piecework.fish`.
    """
    script = app.generate_completion(shell=shell)
    # zsh runs only a function that is named as its file is, and by custom that is `_piecework`.
    print(script.replace("_cyclopts_piecework", "_piecework"))
