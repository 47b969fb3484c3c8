from gpuyard.cli.commands import doctor
from gpuyard.diagnose.doctor.findings import Finding, checks
from tests.commands import gpuyard


def test_a_note_under_a_failed_check_is_marked(monkeypatch):
    found = [Finding("Broken", "Broken."), Finding("Slow", "Slow.", problem=False)]
    result = checks({"GPUs": found, "Pods": found[1:]}), {}
    monkeypatch.setattr(doctor.cluster, "client", lambda *_: None)
    monkeypatch.setattr(doctor.cluster, "run", lambda *_: result)
    lines = [line.strip() for line in gpuyard("doctor").output.splitlines()]
    assert [line for line in lines if line.startswith("-")] == [
        "- Broken.",
        "- Note: Slow.",
        "- Slow.",
    ]
