"""From a `Table`'s numbers and terms to a network's inputs."""
