"""Finding the few objects that belong to something, without a scan of them all."""


class Index:
    """Keys in groups, each key in one at most."""

    def __init__(self) -> None:
        self._group_of: dict[str, str] = {}
        self._members: dict[str, set[str]] = {}

    def put(self, key: str, group: str) -> set[str]:
        """Moves `key` to `group`, or out if that is empty. Returns its old and new groups."""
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
