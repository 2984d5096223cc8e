"""The parts of the report that test the Mosaic kernels, tune them, and race them for `auto`."""
