"""Where a run is computed. `protocol` has the interface, `choice` the list, and each factor a file or folder."""
