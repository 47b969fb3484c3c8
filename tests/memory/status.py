"""The API server's refusals."""


class Refusal(Exception):
    """An HTTP error with the Status object that is its body."""

    def __init__(self, code, reason, message):
        super().__init__(f"{code} {reason}: {message}")
        self.code = code
        self.body = {"kind": "Status", "code": code, "reason": reason, "message": message}


def not_found(kind, name):
    return Refusal(404, "NotFound", f'{kind.plural} "{name}" not found')


def conflict(kind, name, why):
    return Refusal(
        409, "Conflict", f'Operation cannot be fulfilled on {kind.plural} "{name}": {why}'
    )


def invalid(path, why):
    return Refusal(422, "Invalid", f"{'.'.join(map(str, path))}: {why}")
