import pytest

from gpuyard.clouds.ec2_errors import cause_of_launch_failure
from gpuyard.clouds.provider import Cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Could not launch. InsufficientInstanceCapacity - None left.", Cause.STOCK_OUT),
        ("Could not launch Spot Instances. UnfulfillableCapacity - Unable.", Cause.STOCK_OUT),
        ("Unsupported - Your requested instance type is elsewhere.", Cause.STOCK_OUT),
        ("VcpuLimitExceeded - You have requested more.", Cause.QUOTA),
        ("MaxSpotInstanceCountExceeded - Too many.", Cause.QUOTA),
        ("UnauthorizedOperation - No.", Cause.DENIED),
        # Codes that only resemble those of a shortage.
        ("InsufficientFreeAddressesInSubnet - We do not have sufficient addresses.", Cause.OTHER),
        ("RequestLimitExceeded: Request limit exceeded.", Cause.OTHER),
        ("UnsupportedOperation - The image cannot boot this way.", Cause.OTHER),
        # The code wins over the sentence, which counts only where there is no code.
        ("UnauthorizedOperation - The policy 'vCPU limit' denies it.", Cause.DENIED),
        ("We currently do not have sufficient g6.xlarge capacity.", Cause.STOCK_OUT),
        ("You have requested more than your current vCPU limit of 0.", Cause.QUOTA),
        ("You are not authorized to use this launch template.", Cause.DENIED),
        ("Something new.", Cause.OTHER),
    ],
)
def test_the_cause_of_a_failed_launch_comes_from_its_code_if_it_has_one(text, cause):
    assert cause_of_launch_failure(text) is cause
