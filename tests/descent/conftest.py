import pytest

from gradfit._descent import compression


@pytest.fixture
def set_compression(monkeypatch):
    """A function that forces compression of least-squares problems on or off for this test."""

    def set_enabled(is_enabled):
        monkeypatch.setattr(compression, "should_compress", lambda *_: is_enabled)

    return set_enabled


@pytest.fixture(params=[True, False], ids=["compressed", "uncompressed"])
def compression_mode(request, set_compression):
    """Run the test once with compression and once without."""
    set_compression(request.param)
