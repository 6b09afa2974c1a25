"""Where a run is computed. A layout is three independent choices, each made in one place:

- where a tensor lives: `placement`
- how its gradient is summed: `reducer`, or in a fixed order, `exact`
- who updates it: `owners`
"""
