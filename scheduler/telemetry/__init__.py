"""Those who read outcomes: metrics, logs, traces, the ledger and rollouts."""
