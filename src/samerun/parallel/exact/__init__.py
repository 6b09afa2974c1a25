"""`exact: true`: gradients are summed in a tree that the micro-batch numbers fix, whoever runs them.

No other rounding depends on the layout. The loss has a row for each micro-batch, and the norm and the update are
computed on whole tensors.
"""
