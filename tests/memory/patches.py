"""JSON merge patches, and server-side apply with its record of who owns each field.

A field is a path: a tuple of map keys, with a 1-tuple for an item of a keyed list. No function here
changes its arguments.
"""

# Lists whose items are merged by this key. Every other list is replaced whole.
_LIST_KEYS = {"conditions": "type", "ownerReferences": "uid", "containers": "name"}
_NOBODYS = {("apiVersion",), ("kind",)} | {
    ("metadata", each) for each in ("name", "namespace", "uid", "resourceVersion")
}
_ITEM = object()


def merge_patch(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge_patch(result.get(key), value)
    return result


def apply(live, owners, applied, manager):
    """The object and its owners after `manager` applies a configuration by force."""
    merged = _merge(live, applied, ())
    before, after = _fields(live), _fields(merged)
    claimed = set(_fields(applied))
    changed = {path for path in claimed if before.get(path) != after.get(path)}
    previous = owners.get(manager, set())
    owners = {each: paths - changed for each, paths in owners.items()} | {manager: claimed}
    owned = set().union(*owners.values())
    # A list item goes once nobody owns the item itself, whoever has edited a field of it.
    kept = {path for path in _with_parents(owned) if path in owned or isinstance(path[-1], str)}
    dropped = _with_parents(previous) - kept - {("metadata",)}
    return _prune(merged, (), dropped), owners


def owners_after_update(live, owners, updated, manager):
    """The owners after a write other than an apply: `manager` takes the fields it changed."""
    before, after = _fields(live), _fields(updated)
    changed = {path for path in after if before.get(path) != after[path]}
    lost = changed | (before.keys() - after.keys())
    owners = {each: paths - lost for each, paths in owners.items()}
    return owners | {manager: owners.get(manager, set()) | changed}


def _children(value, path):
    """The separately owned parts of a value by their step in a path, or None if it is atomic."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and path == ("metadata", "finalizers"):
        return {(each,): each for each in value}
    if isinstance(value, list) and (key := _LIST_KEYS.get(path[-1])):
        return {(each[key],): each for each in value}
    return None


def _like(value, children):
    return children if isinstance(value, dict) else list(children.values())


def _fields(value, path=()):
    children = _children(value, path)
    if not children:
        return {} if not path or path in _NOBODYS else {path: value}
    found = {path: _ITEM} if path and isinstance(path[-1], tuple) else {}
    for step, child in children.items():
        found |= _fields(child, (*path, step))
    return found


def _with_parents(paths):
    return {path[:length] for path in paths for length in range(1, len(path) + 1)}


def _merge(live, applied, path):
    old, new = _children(live, path), _children(applied, path)
    if old is None or new is None:
        return applied
    merged = {step: _merge(old.get(step), child, (*path, step)) for step, child in new.items()}
    return _like(applied, old | merged)


def _prune(value, path, dropped):
    if not (children := _children(value, path)):
        return value
    left = {
        step: _prune(child, (*path, step), dropped)
        for step, child in children.items()
        if (*path, step) not in dropped
    }
    # The real server leaves null, not {}, where it has removed the last entry.
    return _like(value, left) if left else None
