"""Simulated microscope images with labels, for training. `scenes` is the entry point.

`layouts` positions bodies, `shapes` rasterises them, and `anatomy` derives per-pixel maps from the labels. `cells`
and `nuclei` render the specimen, and `optics` forms the image. All random numbers and textures come from a
`SceneCanvas`.
"""
