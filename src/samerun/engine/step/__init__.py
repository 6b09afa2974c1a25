"""What one step computes, on any layout. `runner` has the order."""
