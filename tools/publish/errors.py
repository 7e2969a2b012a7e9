"""The one exception that publishing reports without a traceback."""


class PublishError(Exception):
    """Its message says what to do, and whether anything has reached the Hub."""
