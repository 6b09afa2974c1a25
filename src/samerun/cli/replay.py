"""`samerun replay`."""


def replay() -> None:
    raise NotImplementedError
