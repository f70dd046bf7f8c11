"""Run the rendered `local-elastic` overlay through an eviction and a new pod. The test plays the autoscaler."""

from tests.deploy.pods import LOCAL, Pods, s3_pod
from tests.deploy.rendering import render

if __name__ == "__main__":
    objects = render(LOCAL.with_name("local-elastic"))
    with s3_pod(objects), Pods(objects) as pods:
        pods.submit("job")
        pods.expect("job", "Starting from step 0")
        noticed = r"(?s)being preempted.*?Saved step (\d+)"
        pods.evict(2, lambda: "Saved step" in pods.output("job").partition("being preempted")[2])
        assert int(pods.expect("job", r"Resuming from step (\d+)")[1]) >= int(pods.expect("job", noticed)[1]) > 0
        pods.expect("job", "The global batch stays 24 rows, now with 1 worker")

        pods.heal()
        grown = r"(?s)about to change the number.*?Saved step (\d+).*?Resuming from step (\d+).*?now with 2 worker"
        saved, resumed = pods.expect("job", grown).groups()
        assert saved == resumed
