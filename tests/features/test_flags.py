from costmodel.features.core.flags import cpu_options


def test_an_option_in_the_users_flags_is_not_overridden(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert "xla_backend_optimization_level" not in cpu_options(1) and "xla_cpu_use_fusion_emitters" in cpu_options(1)
    monkeypatch.delenv("XLA_FLAGS")
    assert cpu_options(1)["xla_backend_optimization_level"] == 1
