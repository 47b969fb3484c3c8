from gpuyard.runtime.rate_limit import TokenBucket


def test_a_token_bucket_refills_at_its_rate_and_no_further_than_its_burst():
    bucket = TokenBucket(burst=2, per_second=4)
    assert [bucket.take(10) for _ in range(3)] == [0, 0, 0.25]
    assert [bucket.take(10.25) for _ in range(2)] == [0, 0.25]
    assert [bucket.take(99) for _ in range(3)] == [0, 0, 0.25]
