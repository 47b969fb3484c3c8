import pytest

from gpuyard.clouds.eks import protection
from gpuyard.clouds.provider import Cause, CloudError
from tests.clouds.eks.wire import Refusal

pytestmark = pytest.mark.integration

A = "gpuyard-gpus-us-east-1a"
ONE_ZONE = {"zones": ("us-east-1a",)}


def protected(group):
    return [bool(state.protected_from_scale_in) for state in group.instance_states]


def recorded(rig, name=A):
    return [key for key in rig.tags(name) if key.startswith("gpuyard.io/protected-")]


def die(params):
    raise Refusal("ValidationError", "The controller is gone")


async def short_of_one(pool, rig, running, name=A):
    await pool.grow(name, running)
    rig.fail_orders(Cause.STOCK_OUT)
    await pool.grow(name, running + 1)
    return rig.scaling_group(name)


@pytest.fixture
def time_passes(monkeypatch):
    return lambda: monkeypatch.setattr(protection, "HOLD_SECONDS", -1)


async def test_a_launch_during_a_cancel_is_the_only_victim_wherever_the_controller_dies(
    pools, rig, time_passes
):
    def launch_and_die_after(params):
        rig.fail_orders(None)
        rig.aws.before("DescribeAutoScalingGroups", die)

    time_passes()
    pool = await pools.create(**ONE_ZONE)
    for action, hook in [
        ("CreateOrUpdateTags", die),
        ("SetInstanceProtection", die),
        ("SetDesiredCapacity", die),
        ("SetDesiredCapacity", launch_and_die_after),
    ]:
        group = await short_of_one(pool, rig, 2)
        busy = list(group.instance_states)
        rig.aws.before(action, hook)
        with pytest.raises(CloudError, match="controller is gone"):
            await pool.cancel(A)
        await pool.cancel(A)
        rig.aws.before("DeleteTags", die)
        with pytest.raises(CloudError, match="controller is gone"):
            await pool.sync_autoscaler_tags({})
        await pool.sync_autoscaler_tags({})
        assert (group.instance_states, group.desired_capacity) == (busy, 2)
        assert (protected(group), recorded(rig)) == ([False, False], [])
    assert (len(rig.aws.scaling.victims), rig.aws.denied) == (1, [])


async def test_cancel_waits_for_an_instance_that_it_cannot_protect(pools, rig):
    pool = await pools.create(**ONE_ZONE)
    group = await short_of_one(pool, rig, 1)
    [state] = group.instance_states
    state.lifecycle_state = "Pending:Wait"
    with pytest.raises(CloudError, match="launching an instance just now"):
        await pool.cancel(A)
    state.lifecycle_state = "InService"
    rig.aws.scaling.record(group, "Launching a new EC2 instance: i-unseen", "Successful")
    with pytest.raises(CloudError, match="launching an instance just now"):
        await pool.cancel(A)
    rig.aws.scaling.record(group, "Terminating EC2 instance: i-unseen", "Successful")
    await pool.cancel(A)
    assert group.desired_capacity == 1


async def test_only_our_protection_is_lifted_and_only_from_a_settled_group(pools, rig, time_passes):
    pool = await pools.create(max=20, **ONE_ZONE)
    group = await short_of_one(pool, rig, 15)
    group.instance_states[0].protected_from_scale_in = True
    await pool.cancel(A)
    await pool.grow(A, 16)
    await pool.cancel(A)
    await pool.remove(A, group.instance_states[-1].instance.id)
    await pool.sync_autoscaler_tags({})
    assert protected(group) == [True] * 14
    time_passes()
    for group.desired_capacity in (13, 15):
        await pool.sync_autoscaler_tags({})
        assert protected(group) == [True] * 14
    group.desired_capacity = 14
    rig.nodegroup(A).status = "UPDATING"
    with pytest.raises(CloudError, match="UPDATING"):
        await pools.controller(max=21).sync_autoscaler_tags({})
    assert (protected(group), recorded(rig)) == ([True] + [False] * 13, [])


async def test_protection_does_not_keep_somebody_else_from_shrinking_a_group(
    pools, rig, time_passes
):
    pool = await pools.create(**ONE_ZONE)
    group = await short_of_one(pool, rig, 2)
    await pool.cancel(A)
    rig.aws.scaling.resize(group, 1)
    time_passes()
    await pool.sync_autoscaler_tags({})
    assert protected(group) == [False]


async def test_protection_in_the_tag_format_of_the_last_release_is_lifted(pools, rig):
    pool = await pools.create(**ONE_ZONE)
    await pool.grow(A, 2)
    group = rig.scaling_group(A)
    for state in group.instance_states:
        state.protected_from_scale_in = True
    value = f"1700000000 {group.instance_states[0].instance.id}"
    tag = {"ResourceId": group.name, "Key": "gpuyard.io/protected-0", "Value": value}
    rig.aws.scaling.backend.create_or_update_tags([tag])
    await pool.sync_autoscaler_tags({})
    assert (protected(group), recorded(rig)) == ([False, True], [])


async def test_deleting_a_pool_lifts_its_protection(pools, rig):
    theirs = rig.foreign_group()
    before = rig.tags(theirs)
    pool = await pools.create("lent", adopt=(theirs,))
    group = await short_of_one(pool, rig, 1, theirs)
    steps = await pools.user("lent", adopt=(theirs,)).plan_delete()
    await pool.cancel(theirs)
    group.replace_autoscaling_group_instances(1, {})
    for step in steps:
        await step.run()
    assert (protected(group), rig.tags(theirs)) == ([False, False], before)

    rig.fail_orders(None)
    pool = await pools.create(**ONE_ZONE)
    await short_of_one(pool, rig, 1)
    await pool.cancel(A)
    await pools.delete(**ONE_ZONE)
    assert f"nodegroup/{A}" not in rig.inventory()


async def test_a_lower_max_spares_what_runs_if_cluster_autoscaler_scales_up_meanwhile(pools, rig):
    pool = await pools.create(scaler="cluster-autoscaler", **ONE_ZONE)
    await pool.grow(A, 2)
    group = rig.scaling_group(A)
    busy = list(group.instance_states)

    def launch_unknown_to_eks(params):
        group.replace_autoscaling_group_instances(1, {})

    rig.aws.before("UpdateNodegroupConfig", launch_unknown_to_eks)
    await pools.controller(scaler="cluster-autoscaler", max=1).sync_autoscaler_tags({})
    assert (group.instance_states, group.max_size) == (busy, 2)
