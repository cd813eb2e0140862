"""What a test does when a download or an outside tool that it needs is missing."""

import os

import pytest


def skip_unless_ci(reason):
    """A developer may be offline, but a CI run that passes must have run every comparison."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
