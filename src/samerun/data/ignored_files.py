"""Files that systems and editors leave among a user's data."""

_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_ENDINGS = "~", ".bak", ":zone.identifier", "\uf03azone.identifier"


def is_ignored(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _NAMES or name.lower().endswith(_ENDINGS)
