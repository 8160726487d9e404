"""From a config to published repositories: plan, check, run the steps, publish."""
