"""The in-memory API server's objects, and the rules for writing and deleting them."""

import itertools
import uuid
from collections import defaultdict
from typing import NamedTuple

from gpuyard.api.meta import timestamp
from gpuyard.kube import kinds
from tests.memory import patches
from tests.memory.admission import admit
from tests.memory.status import Refusal, conflict, invalid, not_found

_NO_GENERATION = {"Node", "Namespace", "ConfigMap", "Event", "Lease", "ServiceAccount", "Secret"}
_SERVER_OWNED = ("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp")


class Ref(NamedTuple):
    """Where an object is stored. `namespace` is None for a cluster-scoped kind."""

    kind: kinds.Kind
    namespace: str | None
    name: str


class Change(NamedTuple):
    """One write. `old` is None for a creation, and `new` for a deletion."""

    version: int
    ref: Ref
    old: dict | None
    new: dict | None


class Store:
    """Objects and their history. A stored object is replaced on each write, and never changed."""

    def __init__(self, clock, on_change):
        self.version = self.compacted = 100
        self.history = []
        self._clock = clock
        self._on_change = on_change
        self._objects = defaultdict(dict)
        self._owners = {}
        self._serials = itertools.count(1)

    def find(self, ref):
        return self._objects[ref.kind].get(ref)

    def get(self, ref):
        if (obj := self.find(ref)) is None:
            raise not_found(ref.kind, ref.name)
        return obj

    def list(self, kind):
        return [obj for _, obj in sorted(self._objects[kind].items())]

    def create(self, ref, obj, manager, *, dry_run=False, as_given=False):
        """With `as_given`, the status and the server's own metadata are kept."""
        ref = ref._replace(name=ref.name or f"{obj['metadata']['generateName']}{self.version:05}")
        if self.find(ref):
            raise Refusal(409, "AlreadyExists", f'{ref.kind.plural} "{ref.name}" already exists')
        new = admit(ref.kind, self._fresh(ref, obj, as_given))
        owners = patches.owners_after_update({}, {}, new, (manager, "Update"))
        return new if dry_run else self._commit(ref, new, owners)

    def patch(self, ref, patch, manager, subresource=None, *, dry_run=False):
        old = self.get(ref)
        self._check_preconditions(ref, old, patch)
        new = self._updated(ref, old, patches.merge_patch(old, patch), subresource)
        owners = patches.owners_after_update(old, self._owners[ref], new, (manager, "Update"))
        return new if dry_run or new == old else self._commit(ref, new, owners)

    def apply(self, ref, applied, manager, subresource=None, *, dry_run=False):
        old, manager = self.find(ref), (manager, "Apply", subresource)
        if not old and subresource:
            raise not_found(ref.kind, ref.name)
        if not old and applied["metadata"].get("uid"):
            raise conflict(ref.kind, ref.name, "uid mismatch: no existing object was found")
        # Each endpoint owns only the fields that it can write.
        mine = {
            key: each for key, each in applied.items() if (key == "status") == bool(subresource)
        }
        new, owners = patches.apply(old or {}, self._owners.get(ref, {}), mine, manager)
        if old:
            self._check_preconditions(ref, old, applied)
            new = self._updated(ref, old, new, subresource, applied=True)
        else:
            new = admit(ref.kind, self._fresh(ref, new), applied=True)
        unchanged = new == old and owners[manager] == self._owners[ref].get(manager, set())
        return new if dry_run or unchanged else self._commit(ref, new, owners)

    def delete(self, ref, uid=None, *, force=False):
        """Removes the object, or marks it if a finalizer or a pod's grace period holds it."""
        old = self.get(ref)
        self.check_uid(ref, uid)
        metadata = old["metadata"]
        grace = 0 if force else _grace_seconds(ref.kind, old)
        if "deletionTimestamp" in metadata and grace >= metadata["deletionGracePeriodSeconds"]:
            return old
        marks = {
            "deletionTimestamp": timestamp(self._clock.time() + grace),
            "deletionGracePeriodSeconds": grace,
        }
        if "generation" in metadata and "deletionTimestamp" not in metadata:
            marks["generation"] = metadata["generation"] + 1
        return self._commit(ref, old | {"metadata": metadata | marks}, self._owners[ref])

    def check_uid(self, ref, uid):
        if uid not in (None, self.get(ref)["metadata"]["uid"]):
            raise conflict(ref.kind, ref.name, f"Precondition failed: UID in precondition: {uid}")

    def _check_preconditions(self, ref, old, sent):
        sent, metadata = sent.get("metadata", {}), old["metadata"]
        if sent.get("resourceVersion") not in (None, "", metadata["resourceVersion"]):
            raise conflict(ref.kind, ref.name, "the object has been modified")
        if sent.get("uid") not in (None, "", metadata["uid"]):
            raise invalid(("metadata", "uid"), "field is immutable")

    def _fresh(self, ref, obj, as_given=False):
        generated = {
            "uid": str(uuid.UUID(int=next(self._serials))),
            "creationTimestamp": timestamp(self._clock.time()),
            "generation": None if ref.kind.kind in _NO_GENERATION else 1,
        }
        metadata = generated | obj["metadata"] if as_given else obj["metadata"] | generated
        if "deletionTimestamp" in metadata:
            metadata.setdefault("deletionGracePeriodSeconds", 30)
        obj = obj | {"metadata": metadata | {"name": ref.name, "namespace": ref.namespace}}
        if not as_given and ref.kind != kinds.NODE:
            obj.pop("status", None)
        return {"status": {"phase": "Pending"}} | obj if ref.kind == kinds.POD else obj

    def _updated(self, ref, old, new, subresource, *, applied=False):
        """`new` without the changes that this endpoint ignores, validated, with its generation."""
        writable = {"status"} if subresource else (old.keys() | new.keys()) - {"status"}
        if ref.kind in (kinds.NODE, kinds.POD):
            writable.add("metadata")
        new = {key: old[key] for key in old if key not in writable} | {
            key: new[key] for key in new if key in writable
        }
        fixed = {key: old["metadata"].get(key) for key in _SERVER_OWNED}
        new = admit(ref.kind, new | {"metadata": new["metadata"] | fixed}, applied=applied)
        if fixed["generation"] and new.get("spec") != old.get("spec"):
            new["metadata"]["generation"] += 1
        return new

    def _commit(self, ref, new, owners):
        self.version += 1
        metadata = new["metadata"] | {"resourceVersion": str(self.version)}
        new, old = new | {"metadata": metadata}, self.find(ref)
        gone = metadata.get("deletionGracePeriodSeconds", 0) == 0 and (
            "deletionTimestamp" in metadata and not metadata.get("finalizers")
        )
        if gone:
            del self._objects[ref.kind][ref], self._owners[ref]
        else:
            self._objects[ref.kind][ref], self._owners[ref] = new, owners
        self.history.append(Change(self.version, ref, old, None if gone else new))
        self._on_change(self.history[-1])
        if gone:
            self._collect_garbage(metadata["uid"])
        return new

    def _collect_garbage(self, owner_uid):
        everything = {ref: obj for each in self._objects.values() for ref, obj in each.items()}
        alive = {obj["metadata"]["uid"] for obj in everything.values()}
        for ref, obj in everything.items():
            uids = {each.get("uid") for each in obj["metadata"].get("ownerReferences", ())}
            if owner_uid in uids and not uids & alive and self.find(ref):
                self.delete(ref)


def _grace_seconds(kind, obj):
    if kind != kinds.POD or not obj["spec"].get("nodeName"):
        return 0
    finished = obj["status"].get("phase") in ("Succeeded", "Failed")
    return 0 if finished else obj["spec"]["terminationGracePeriodSeconds"]
