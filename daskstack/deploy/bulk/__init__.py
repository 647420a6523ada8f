"""Deploying a large fleet in time that grows with its size, and not with its square.

Pulumi rewrites its whole state around every step. The models' own objects are made with one write at the
end. They all carry the stack's label, so after a kill they can be found without the state.
"""
