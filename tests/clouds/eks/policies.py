"""Enough of IAM's evaluation to hold the controller to its policy. What it does not know fails."""

from fnmatch import fnmatchcase


def allows(policy, action, resource, context):
    return any(
        statement["Effect"] == "Allow"
        and any(fnmatchcase(action, each) for each in _many(statement["Action"]))
        and any(fnmatchcase(resource, each) for each in _many(statement["Resource"]))
        and all(
            _OPERATORS[operator](context.get(key), _many(wanted))
            for operator, tests in statement.get("Condition", {}).items()
            for key, wanted in tests.items()
        )
        for statement in policy["Statement"]
    )


def _many(value):
    return value if isinstance(value, list) else [value]


_OPERATORS = {
    "StringEquals": lambda value, wanted: value in wanted,
    "Null": lambda value, wanted: (value is None) == (wanted == ["true"]),
    "ForAllValues:StringLike": lambda values, wanted: all(
        any(fnmatchcase(value, each) for each in wanted) for value in values or ()
    ),
}
