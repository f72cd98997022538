"""From a model to a bundle for a target, and running that there: on this machine, or over ssh."""
