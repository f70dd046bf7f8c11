"""finetune.py under FSDP2, where each rank saves and uploads its own shard. Pass --gpu: on CPUs this runs as DDP."""

import finetune

if __name__ == "__main__":
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    finetune.main(settings=lambda options: {"fsdp": True, "fsdp_config": config})
