from tests.job_fixtures import *  # noqa: F403
