"""Which frames count as the user's."""

from torch._inductor.codecache import PyCodeCache

from pyguard_kernels.runtime.site import locate


def test_inductors_code_is_not_the_users_wherever_it_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    generated = PyCodeCache.load("def call(function):\n    return function()\n")
    assert generated.__file__.startswith(str(tmp_path))
    assert [frame.path for frame in generated.call(locate).frames] == [__file__]
