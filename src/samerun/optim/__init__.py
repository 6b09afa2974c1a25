"""From summed gradients to new weights: groups, optimizers, schedules, clipping, loss scaling and EMA."""
