"""The one exception that the build reports without a traceback."""


class BuildError(Exception):
    """A fault in the sources, the options or the machine, with a message that says what to do."""
