"""finetune.py with a LoRA adapter. Checkpoints and the export hold the adapter only. Needs `peft`."""

import finetune
from peft import LoraConfig, get_peft_model

if __name__ == "__main__":
    adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05)
    finetune.main(adapt=lambda model: get_peft_model(model, adapter))
