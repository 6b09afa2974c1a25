"""The built-in tasks. They use the public names, like anyone else's."""
