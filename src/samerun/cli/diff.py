"""`samerun diff`."""


def diff() -> None:
    raise NotImplementedError
