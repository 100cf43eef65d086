import pytest
import torch
from composer import Trainer
from composer.distributed.fsdp2_utils import generate_default_policy

from composer_ext.compat.composer import (
    has_fsdp_policy,
    is_compiled_whole,
    mark_fsdp_unit,
    set_precision_config,
    take_loaded_rng_state,
    weights_only_state,
    write_checkpoint_file,
)
from tests.tiny import Tiny


def test_the_precision_config_is_set():
    state = Trainer(model=Tiny()).state
    set_precision_config(state, {"margin": 1})
    assert state.precision_config == {"margin": 1}


def test_the_checkpoints_random_state_is_taken_once(tmp_path):
    Trainer(model=Tiny(), seed=3).save_checkpoint(str(tmp_path / "saved.pt"))
    saved = torch.get_rng_state()
    trainer = Trainer(model=Tiny(), seed=4, load_path=str(tmp_path / "saved.pt"))
    assert torch.equal(take_loaded_rng_state(trainer)[0]["torch"], saved)
    assert take_loaded_rng_state(trainer) is None


def test_weights_alone_are_written_as_composer_writes_them(tmp_path):
    trainer = Trainer(model=Tiny())
    trainer.save_checkpoint(str(tmp_path / "theirs.pt"), weights_only=True)
    write_checkpoint_file({"state": weights_only_state(trainer.state)}, str(tmp_path / "ours.pt"))
    assert (tmp_path / "ours.pt").read_bytes() == (tmp_path / "theirs.pt").read_bytes()


def test_a_renamed_attribute_is_an_error():
    class Renamed:
        pass

    with pytest.raises(AttributeError):
        set_precision_config(Renamed(), None)
    with pytest.raises(AttributeError):
        take_loaded_rng_state(Renamed())


@pytest.mark.filterwarnings("ignore:The _fsdp_wrap attribute")
@pytest.mark.parametrize("is_unit", [False, True])
def test_composers_fsdp_reads_the_mark(is_unit):
    model = Tiny()
    block = model.model.blocks[0]
    assert not has_fsdp_policy(block)
    mark_fsdp_unit(block, is_unit)
    assert has_fsdp_policy(block)
    assert generate_default_policy(model)._lambda_fn(block) is is_unit


@pytest.mark.parametrize("config", [None, {"backend": "eager"}])
def test_compile_config_is_noticed(config):
    assert is_compiled_whole(Trainer(model=Tiny(), compile_config=config).state) == (config is not None)
