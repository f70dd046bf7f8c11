"""finetune.py on as many workers as there are: pass a range, such as --workers 1-4."""

import finetune
import ray.train

BATCH = 24  # which 1, 2, 3, 4, 6 and 12 workers can keep, at 2 rows a pass


def settings(options):
    """So that the batch does not depend on how many workers the run happens to begin with."""
    return {"gradient_accumulation_steps": max(1, BATCH // 2 // ray.train.get_context().get_world_size())}


if __name__ == "__main__":
    finetune.main(settings=settings)
