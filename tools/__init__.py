"""Project chores that take more than a line of the Makefile."""
