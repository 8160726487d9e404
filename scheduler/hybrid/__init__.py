"""Serving one model from several pools, and telling the control process how each does."""
