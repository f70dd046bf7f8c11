"""Two machines with two workers each, one absolute output_dir on private disks, and a machine that is lost."""

import tempfile

from harness.jobs.cues import first_time, node_number, note, wait_for_commit, wait_for_signal
from harness.jobs.job import Job
from harness.jobs.recipes import build
from harness.jobs.worker import On, note_uninterrupted, train
from harness.machines import Machines, store


def work():
    def trainer():
        return build(output_dir="/scratch/out")

    def pause(control):
        if first_time("pause"):
            wait_for_commit(4)
            wait_for_signal("never")

    note("machine", node_number())
    note_uninterrupted(trainer)
    train(trainer(), On("step_begin", 6, pause))


if __name__ == "__main__":
    with store() as s3, Machines() as machines, tempfile.TemporaryDirectory() as folder:
        job = Job(machines, s3, folder)
        running = job.submit(work, workers=4, per_node=2, max_failures=1)
        running.wait_for(lambda: len(running.notes("waiting")) == 4)
        assert sorted(running.notes("machine")) == [1, 1, 2, 2]
        machines.kill(running.notes("machine", rank=0)[0])
        machines.heal()

        assert running.succeeded().weights == running.expected
        assert running.steps == [*range(1, 7), *range(5, 13)]
        assert running.lines("to 2 disk(s)")
        assert job.damage() == []
