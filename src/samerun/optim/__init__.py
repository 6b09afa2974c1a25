"""From summed gradients to new weights: groups, optimizers, schedules, clipping and loss scaling."""
