import pytest

from wsikit.errors import UsageError
from wsikit.pipeline.run_options import RunOptions


def test_whoever_asks_for_a_gpu_is_not_sent_to_the_cpu():
    with pytest.raises(UsageError, match="'cuda' for NVIDIA"):
        RunOptions(device="gpu")
