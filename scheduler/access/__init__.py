"""Who may call, what they may name, and how much."""
