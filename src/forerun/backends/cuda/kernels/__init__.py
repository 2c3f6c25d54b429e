"""The Triton kernels.

A graph replays a kernel with the same arguments and grid, so each reads its count of rows from the device.
Programs past that count write nothing, and with every count at zero a whole step changes nothing.
"""
