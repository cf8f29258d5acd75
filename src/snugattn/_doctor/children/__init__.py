"""Scripts that the examined Python runs. It may be as old as 3.7, and has none of our dependencies."""
