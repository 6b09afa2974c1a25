"""What reading the data passed over or changed. It is kept with the tokens, to be said at every start."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    _found: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, text: str, place: str, count: int = 1) -> None:
        """`text` reads on from a number."""
        before, first = self._found.get(text, (0, place))
        self._found[text] = before + count, first

    def lines(self) -> list[str]:
        return [f"{count:,} {text}. The first: {first}." for text, (count, first) in self._found.items()]
