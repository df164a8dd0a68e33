"""Expert load balancing on plain arrays: loads to a placement, two placements to moves, and their files."""
