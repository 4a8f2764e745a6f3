"""One module for each command, named after it, with a `command`. `cli.app.COMMANDS` lists them."""
