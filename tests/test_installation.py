"""The checks of .ci/installs that need no new environment."""

from outlast.numerics.arrays import compiled


def test_kernel_compiles_without_cache_directory():
    """Numba treats a function that has no file as it does one in a read-only installation."""
    assert compiled(eval("lambda x: x + 1"))(2) == 3
