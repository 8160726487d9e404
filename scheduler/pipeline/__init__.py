"""The one path of every request, from a front end's operation to its outcome."""
