"""The options of a job, each declared once for the command line, `models.toml` and Python.

An option is one attribute of a group: its name is the TOML key and the Python keyword, its class is its type and its
parser, and its arguments are the flags, the help and the default. `tasks` joins the groups for each command.

The commands' help is made from this package, so it imports NumPy and the other rooms only inside functions.
"""
