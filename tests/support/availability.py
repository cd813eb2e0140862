"""What a test does when a download or an outside tool that it needs is missing."""

import os

import pytest


def skip_unless_ci(reason):
    """Skips the test, or fails it in CI. A developer may be offline, but CI must run every comparison."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
