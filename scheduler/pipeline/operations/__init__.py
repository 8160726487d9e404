"""What differs between kinds of request."""
