"""The command line: arguments in, tables out, errors as exit codes."""
