import pytest

import looptir as lt
from tests.support.backends import has_gpu


@pytest.fixture(autouse=True)
def not_simulating(monkeypatch):
    monkeypatch.delenv("LOOPTIR_SIMULATE", raising=False)


@pytest.mark.parametrize(
    ("text", "kind", "arch"),
    [
        ("cuda -arch=sm_89", "cuda", "sm_89"),
        ("cuda --arch sm_90", "cuda", "sm_90a"),
        ("cuda-sim", "cuda-sim", "sm_90a"),
        ("cuda-sim -arch=sm_86", "cuda-sim", "sm_86"),
        ("nvidia/nvidia-a100", "cuda", "sm_80"),
        ("nvidia/nvidia-h100", "cuda", "sm_90a"),
        ("llvm -mcpu=skylake-avx512", "c", "native"),
        ("cpu", "c", "native"),
    ],
)
def test_text_names_a_target_and_prints_back(text, kind, arch):
    target = lt.target.Target(text)
    assert (target.kind, target.arch) == (kind, arch)
    assert lt.Target(str(target)) == lt.Target(target) == target


def test_figures():
    assert lt.Target("cuda-sim").sm_count == 132
    assert lt.Target("cuda -sm_count=4").limits.sm_count == 4
    assert lt.Target("nvidia/nvidia-a100").limits.shared_per_block == 166912
    assert lt.Target("c").limits is None


def test_the_default_is_the_enclosing_target_then_what_can_run():
    with lt.Target("c"):
        with lt.Target("cuda -arch=sm_80"):
            assert lt.Target().arch == "sm_80"
        assert lt.Target().kind == "c"
    assert lt.Target().kind == ("cuda" if has_gpu() else "cuda-sim")


@pytest.mark.parametrize(("setting", "kind"), [("1", "cuda-sim"), ("0", "cuda")])
def test_simulating(setting, kind, monkeypatch):
    monkeypatch.setenv("LOOPTIR_SIMULATE", setting)
    assert lt.Target("cuda").kind == lt.Target("nvidia/nvidia-a100").kind == lt.cuda().kind == kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metal", "unknown target 'metal'; the targets are cuda"),
        ("", "unknown target"),
        (3, "unknown target"),
        ("cuda -arch=sm_35", "unknown architecture 'sm_35'"),
        ("cuda -arch", "cannot read the option"),
        ("c -arch=sm_80", "cannot read the option"),
        ("cuda -sm_count=0", "from 1"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(lt.BuildError, match=message):
        lt.Target(text)
