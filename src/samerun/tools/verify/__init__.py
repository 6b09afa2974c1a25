"""Shows on a user's own task that each layout, and a resume on it, gives the single-process run.

`runner` runs a `Trial` in fresh processes, where `recording` takes its `Trace`; `trace` compares two of those, within a
`tolerance` or bit for bit. These four know nothing of the command. `procedure` decides which trials it runs, `causes`
explains a difference and `report` prints it.

The process that starts the trials runs neither the user's code nor a kernel, so that it stays safe to fork.
"""
