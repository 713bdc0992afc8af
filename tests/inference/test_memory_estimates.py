"""A fit that cannot fit in memory raises before it allocates, with the size and the remedy."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import outlast as ol
from outlast.numerics import memory


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC_ROOT", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path / "cgroup")

    def write_files(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write_files


def test_available_memory_is_the_least_of_the_machine_and_every_enclosing_group(write_system_files):
    assert memory.get_available_memory() == memory.get_memory_limit() > 0
    write_system_files({"proc/meminfo": "MemTotal: 900000 kB\nMemAvailable:   500000 kB\n"})
    assert memory.get_available_memory() == 512_000_000
    write_system_files(
        {
            "proc/self/cgroup": "0::/job/step\n",
            "cgroup/job/step/memory.max": "max\n",
            "cgroup/job/memory.max": "400000000\n",
            "cgroup/job/memory.stat": "anon 100000000\nfile 250000000\nanon_thp 0\n",
        }
    )
    assert (memory.get_memory_limit(), memory.get_available_memory()) == (400_000_000, 300_000_000)


def test_version_1_container_sees_its_limit_at_the_root(write_system_files):
    write_system_files(
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            "cgroup/memory/memory.limit_in_bytes": "200000000\n",
            "cgroup/memory/memory.stat": "rss 1\ntotal_rss 50000000\ntotal_rss_huge 0\n",
        }
    )
    assert memory.get_available_memory() == 150_000_000


def test_fit_names_the_size_and_the_remedy(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 120_000_000)
    rng = np.random.default_rng(0)
    y = ol.Outcome(rng.exponential(size=6000), rng.random(6000) < 0.5)
    codes = sparse.random_array((6000, 3000), density=0.004, rng=rng)
    with pytest.raises(ol.InputError, match=r"6,000 rows by 3,000 columns needs about \d+ MB.* 120 MB .*'lasso'"):
        ol.Cox().fit(codes, y)
    assert not ol.Cox(penalty="lasso", alpha=1.0, correction=None).fit(codes, y).coef_.any()
    with pytest.raises(ol.InputError, match="this model needs a dense design"):
        ol.CureCox(penalty="lasso").fit(codes, y)
    with pytest.raises(ol.InputError, match=r"needs about 144 MB.*SciPy sparse matrix"):
        ol.Cox().fit(np.zeros((6000, 1500)), y)
    table = pd.DataFrame({"site": (np.arange(6000) % 1500).astype(str), "age": np.r_[np.nan, rng.random(5999)]})
    with pytest.raises(ol.InputError, match="missing='indicator'"):
        ol.Cox(categorical=["site"]).fit(table, y)
