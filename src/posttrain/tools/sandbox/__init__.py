"""This package gives an episode a shell in a container, and scores it with the task's hidden tests."""
