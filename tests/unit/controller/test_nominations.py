"""When a pending pod's expected node is rejected, and how the attempts back off."""

from gpuyard.controller.state.nominations import BIND_SECONDS, PARTITION_SECONDS, Nomination


def test_the_scheduler_gets_its_time_from_when_it_can_see_the_devices():
    nomination = Nomination()
    nomination.expect("a", False, 0)
    assert not nomination.expired(PARTITION_SECONDS - 1)
    assert nomination.expired(PARTITION_SECONDS)
    nomination.expect("a", True, PARTITION_SECONDS)
    assert not nomination.expired(PARTITION_SECONDS + BIND_SECONDS - 1)
    assert nomination.expired(PARTITION_SECONDS + BIND_SECONDS)


def test_a_pod_that_no_node_suits_is_tried_less_and_less_often():
    nomination, rejections = Nomination(), []
    for now in range(4 * 3600):
        if nomination.backing_off(now):
            continue
        node = next(n for n in map(str, range(99)) if n not in nomination.rejected_nodes(now))
        nomination.expect(node, True, now)
        if nomination.expired(now):
            nomination.reject([], now)
            rejections.append(now)
    assert rejections[:4] == [15, 31, 76, 181]
    assert len(rejections) == len(nomination.rejected_nodes(now)) < 25
    assert not nomination.rejected_nodes(now + 3600)
