"""The control process, and the state that it keeps."""
