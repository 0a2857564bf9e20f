"""A mask with named structures, in the formats that clinicians' viewers open."""
