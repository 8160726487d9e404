"""Guides as grammars for llguidance, and which of them can be enforced."""
