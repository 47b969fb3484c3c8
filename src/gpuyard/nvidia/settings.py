"""Tracks which of NVIDIA's settings an import has used, so that it can report all the others."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from gpuyard.config.document import Document, KeyPath
from gpuyard.config.validate import (
    FileDiagnostic,
    InvalidFileError,
    convert,
    diagnostic_at,
    dotted,
    nearest,
)
from gpuyard.errors import GpuyardError

# A whole installation has a few hundred settings that are not carried over.
MAX_SKIPPED_SETTINGS = 5000


class Reason(NamedTuple):
    """Why a setting is not carried over. `needs_review` means that workloads may be affected."""

    text: str
    needs_review: bool = True


class ImportReport:
    """The errors, warnings and unneeded settings that an import has found so far."""

    def __init__(self) -> None:
        self.errors: list[FileDiagnostic] = []
        self.warnings: list[FileDiagnostic] = []
        self.not_needed: list[FileDiagnostic] = []
        self._skipped = 0

    def skip(self, setting: FileDiagnostic, *, needs_review: bool = True) -> None:
        """Records one setting that is not carried over unchanged."""
        self._skipped += 1
        if self._skipped > MAX_SKIPPED_SETTINGS:
            raise GpuyardError(
                f"{setting.place}: by here, over {MAX_SKIPPED_SETTINGS:,} settings cannot be "
                "carried over.",
                "Check that this is the right file, and take out what is not NVIDIA's.",
            )
        (self.warnings if needs_review else self.not_needed).append(setting)

    def warn(self, document: Document, why: str) -> None:
        """Records a warning about a whole document."""
        name = " ".join(each.raw for each in (document.at("kind"), document.at("metadata", "name")))
        self.warnings.append(FileDiagnostic(document.file, document.line, name.strip(), why))


class Settings:
    """A section of a document, which remembers the keys that were used or reported."""

    def __init__(self, document: Document, report: ImportReport, *prefix: str | int) -> None:
        self._document = document
        self._import_report = report
        self._prefix = prefix
        self._handled: set[KeyPath] = set()

    def under(self, *path: str | int) -> "Settings":
        """Returns a subsection, which shares this section's record of handled keys."""
        part = Settings(self._document, self._import_report, *self._prefix, *path)
        part._handled = self._handled
        return part

    def at(self, *path: str | int) -> Document:
        return self._document.at(*self._prefix, *path)

    def peek(self, *path: str | int, of: Any, default: Any = None) -> Any:
        """Returns a value of the type `of`, without marking its key as handled.

        An empty value counts as unset, as it does in NVIDIA's Go code.
        """
        node = self.at(*path)
        if node.value in (None, ""):
            return default
        if of is str and not isinstance(node.value, dict | list):
            return node.raw
        try:
            return convert(self._document, of, (*self._prefix, *path))
        except InvalidFileError as error:
            self._import_report.errors += error.diagnostics
            return default

    def take(self, *path: str | int, of: Any, default: Any = None) -> Any:
        """Returns a value as `peek` does, and marks its key as carried over."""
        self._handled.add((*self._prefix, *path))
        return self.peek(*path, of=of, default=default)

    def take_env(self, name: str, *, of: Any = str) -> Any:
        """Takes a variable from the list `env`. If it is repeated, the last value counts."""
        found = None
        for position, each in self.at("env").children.items():
            if each.at("name").value == name and "value" in each.children:
                self._handled.add((*self._prefix, "env", position))
                found = self.peek("env", position, "value", of=of)
        return found

    def warn(self, *path: str | int, why: str) -> None:
        """Reports that a setting is dropped or changed, and marks its key as handled."""
        full = (*self._prefix, *path)
        self._handled.add(full)
        self._import_report.skip(diagnostic_at(self._document, full, why))

    def error(self, *path: str | int, why: str) -> None:
        """Reports an invalid setting, which fails the import."""
        self._import_report.errors.append(
            diagnostic_at(self._document, (*self._prefix, *path), why)
        )

    def skip_all(self, *, why: str) -> None:
        """Reports every unhandled key of this section as not needed, for one reason."""
        self.report_rest({"*": Reason(why, needs_review=False)})
        self._handled.add(self._prefix)

    def report_rest(self, reasons: Mapping[str, Reason]) -> None:
        """Reports every unhandled key, with the reason of the first glob pattern that matches."""
        self._report(self.at(), self._prefix, reasons)

    def _report(self, node: Document, path: KeyPath, reasons: Mapping[str, Reason]) -> None:
        if path in self._handled or _is_empty(node):
            return
        key = dotted(path[len(self._prefix) :])
        reason = next((why for like, why in reasons.items() if fnmatchcase(key, like)), None)
        opened = any(each[: len(path)] == path for each in self._handled)
        is_env = path[-1:] == ("env",) and isinstance(node.value, list)
        if node.children and (opened or is_env or (not reason and isinstance(node.value, dict))):
            inherited = {**reasons, "*": reason} if reason else reasons
            for step, child in node.children.items():
                self._report(child, (*path, step), inherited)
            return
        if reason and reason.needs_review and _is_off(node):
            reason = Reason("it is off.", needs_review=False)
        text, needs_review = reason or Reason(f"gpuyard has no such setting.{self._hint(path)}")
        if path[-2:-1] == ("env",):
            path = (*path[:-1], node.at("name").raw)  # Never its value, which may be a secret.
        self._import_report.skip(
            FileDiagnostic(node.file, node.line, dotted(path), text), needs_review=needs_review
        )

    def _hint(self, path: KeyPath) -> str:
        """Suggests a known key in place of the first unknown key on `path`."""
        for depth, step in enumerate(path):
            known = {
                str(e[depth]) for e in self._handled if e[:depth] == path[:depth] and e[depth:]
            }
            if str(step) not in known:
                near = nearest(str(step), known)
                return f" Did you mean {near}?" if near else ""
        return ""


def _is_empty(node: Document) -> bool:
    if isinstance(node.value, dict | list):
        return all(map(_is_empty, node.children.values()))
    return node.value in (None, "")


def _is_off(node: Document) -> bool:
    switches = (node.at(key) for key in ("enabled", "enable", "deployCR"))
    return any(each.value is False for each in (node, *switches))
