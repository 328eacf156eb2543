"""Export to a bioimage.io package: one graph from raw pixels to a label image, for programs that do not have cpn.

The graph reimplements cpn's NumPy normalisation and decoding in torch, and tests check that both agree. Its code runs
only under torch's tracer, where sizes are tensors. It therefore must not branch on a size or a value, and it creates
tensors through `operators` or from buffers, since the tracer would pin any other to the CPU.
"""
