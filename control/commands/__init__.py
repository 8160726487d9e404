"""What each command does. The command line imports one only to run it."""
