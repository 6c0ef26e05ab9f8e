"""The op for work along the last axis: norms, rotations, gates and the copies beside them, in one launch."""
