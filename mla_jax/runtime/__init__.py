"""What every op runs through: checks, the choice of a backend, `jit` and meshes."""
