"""An index over cached objects, such as pods by node, which avoids scanning them all."""


class Index:
    """Assigns keys to named groups. A key is in at most one group."""

    def __init__(self) -> None:
        self._group_of: dict[str, str] = {}
        self._members: dict[str, set[str]] = {}

    def put(self, key: str, group: str) -> set[str]:
        """Moves `key` to `group`, or removes it if `group` is "". Returns the groups affected."""
        if old := self._group_of.pop(key, ""):
            self._members[old].remove(key)
            if not self._members[old]:
                del self._members[old]
        if group:
            self._group_of[key] = group
            self._members.setdefault(group, set()).add(key)
        return {old, group} - {""}

    def members(self, group: str) -> list[str]:
        return sorted(self._members.get(group, ()))
