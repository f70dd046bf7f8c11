import pytest
from ray.train import RunConfig

from ray_ckpt_bridge import ConfigurationError, prepare_run


@pytest.mark.parametrize("name", ["café", "base "])
def test_a_run_name_is_refused_before_anything_is_stored(name, tmp_path):
    with pytest.raises(ConfigurationError, match="The run name"):
        prepare_run(RunConfig(name=name, storage_path=str(tmp_path / "runs")))
    assert not (tmp_path / "runs").exists()
