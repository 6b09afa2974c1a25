"""`samerun samples`."""


def samples() -> None:
    raise NotImplementedError
