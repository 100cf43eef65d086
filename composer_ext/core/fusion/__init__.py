"""Run a norm, the projections after it and a whole feed-forward as one layer of the backend's.

The model keeps its own modules and Parameters. A fused norm hands on its input in place of its output, and the
modules that receive that run the backend's fused layer on the weights that they hold at that moment.
"""
