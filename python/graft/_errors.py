"""The exceptions of the Python API. Their messages are the commands' own."""


class Error(Exception):
    """The work failed, as when a command exits with status 1."""


class InputError(Error, ValueError):
    """A keyword, a file or a row is wrong, as when a command exits with status 2."""


Error.__module__ = InputError.__module__ = "graft"
