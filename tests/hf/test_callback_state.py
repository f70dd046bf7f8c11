import json

from opacus.accountants import RDPAccountant
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from ray_ckpt_bridge.hf.resume.callback_state import restore_in_place


def test_a_callback_carries_a_privacy_accountant_across_a_resume():
    def attempt():
        class KeepAccountant(TrainerCallback, ExportableState):
            def state(self):
                return {"args": {}, "attributes": {"history": accountant.history}}

            def on_train_begin(self, args, state, control, **kwargs):
                accountant.history = [tuple(entry) for entry in getattr(self, "history", [])]

        accountant = RDPAccountant()
        return KeepAccountant(), accountant

    (first, spent), (second, restored) = attempt(), attempt()
    spent.step(noise_multiplier=1.0, sample_rate=0.1)
    restore_in_place([second], json.loads(json.dumps({"KeepAccountant": first.state()})))
    second.on_train_begin(None, None, None)

    assert restored.history == spent.history == [(1.0, 0.1, 1)]


def test_early_stopping_keeps_its_count_and_takes_a_new_patience():
    saved, now = EarlyStoppingCallback(2), EarlyStoppingCallback(5)
    saved.early_stopping_patience_counter = 1
    restore_in_place([now], {"EarlyStoppingCallback": saved.state()})
    assert (now.early_stopping_patience, now.early_stopping_patience_counter) == (5, 1)
