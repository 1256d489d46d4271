"""The one way to run a job: plan, run tasks, publish."""
