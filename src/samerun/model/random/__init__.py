"""`randomness: sample`: a sample gets the same random numbers in a micro-batch of any size."""
