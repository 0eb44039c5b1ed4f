"""The benchmark of each family against transformers, at tiny shapes."""

import pytest

from toolkit.bench import families
from toolkit.models.presets import MODEL_PRESETS
from toolkit.models.synthetic import get_small_settings, random_checkpoint
from toolkit_kernels.cpu import NumbaKernels


@pytest.mark.parametrize("name", families.REDUCED_SETTINGS)
def test_each_reduced_model_takes_about_one_gigabyte(name):
    checkpoint = random_checkpoint(name, vocab_size=families.VOCAB_SIZE, **families.REDUCED_SETTINGS[name])
    assert 0.3e9 < checkpoint.weight_bytes(NumbaKernels(checkpoint.config.dtype, 1)) < 1.3e9


@pytest.mark.slow
@pytest.mark.parametrize("name", families.REDUCED_SETTINGS)
def test_each_family_is_measured_against_both_dtypes(name, monkeypatch):
    monkeypatch.setattr(families, "MAX_SPEEDUP", float("inf"))
    settings = families.REDUCED_SETTINGS[name] | get_small_settings(name)
    row = families.compare_family(name, settings, families.Workload(8, 3, 1))
    assert len(row) == 7
    assert all(value > 0 for value in row.values())


def test_an_unknown_preset_is_rejected(capsys):
    assert families.REDUCED_SETTINGS.keys() <= MODEL_PRESETS.keys()
    with pytest.raises(SystemExit):
        families.main(["gpt-5"])
    assert "unknown preset 'gpt-5'" in capsys.readouterr().err
